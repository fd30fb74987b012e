"""A process that runs the user's function under a parameter server."""
