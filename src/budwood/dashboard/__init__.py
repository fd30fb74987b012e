"""A run in the browser: served live, or written to one file."""
