"""Align language models with their own judgment."""
