"""The built-in reward functions, which check a reply by rule."""
