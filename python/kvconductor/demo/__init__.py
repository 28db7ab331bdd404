"""The real server, fed over real ZMQ sockets by simulated engines."""
