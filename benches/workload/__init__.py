"""Prompts, the simulated engines that serve them, and the events that those publish."""
