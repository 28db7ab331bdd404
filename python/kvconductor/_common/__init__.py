"""What several packages share. Nothing here knows of sockets or of the index."""
