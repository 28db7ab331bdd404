//! Bytes to events and queries, and matches to bytes. It knows nothing of the index.

mod codec;
mod events;
mod query;

pub use self::events::{BatchDecoder, PostedBatch};
pub use self::query::{Format, Request, RequestDecoder, decode_matches, encode_error, encode_matches};
