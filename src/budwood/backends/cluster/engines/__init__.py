"""The engines, which start an agent on each host and carry bytes to and from it."""
