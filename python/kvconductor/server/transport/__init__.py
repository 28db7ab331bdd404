"""HTTP/1.1 under an ASGI application, with limits on what clients can take. It knows no routes."""
