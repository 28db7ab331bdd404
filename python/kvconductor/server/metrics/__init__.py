"""Prometheus metrics, read from the conductor at each scrape. Most have MindIE-Motor's names."""
