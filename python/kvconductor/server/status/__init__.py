"""A conductor's condition in plain words, worked out once for the status page and the terminal."""
