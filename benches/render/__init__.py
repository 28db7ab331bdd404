"""The chats of the `render` suite. The crate in this folder times Dynamo on them."""
