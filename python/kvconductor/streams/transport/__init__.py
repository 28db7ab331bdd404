"""ZMQ sockets and the one thread that waits on them. It knows nothing of sequence numbers or events."""
