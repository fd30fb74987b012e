"""Embedding tables for any 64-bit id, in numpy: finding rows, making them and updating them."""
