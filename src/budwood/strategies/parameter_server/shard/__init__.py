"""One server's part of the model."""
