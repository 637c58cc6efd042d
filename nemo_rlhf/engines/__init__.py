"""Rollout engines, and when they hold weights."""
