"""From ZMQ sockets to the core: receiving, ordering and replay, all on one thread."""
