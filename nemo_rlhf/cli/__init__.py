"""From a command line to settings to objects. The only package that picks implementations."""
