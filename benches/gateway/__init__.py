"""The gateway beside other gateways, each in front of the same simulated engines."""
