"""Losses and pair selection: pure functions, named as in the papers."""
