"""The loop, and what it writes to a run's folder."""
