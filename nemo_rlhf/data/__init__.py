"""Files, row formats and chat templates."""
