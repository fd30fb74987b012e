"""The first server, which hands out the work and commits the updates."""
