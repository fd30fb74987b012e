"""Embedding tables for any 64-bit id, in numpy: finding rows, creating them and updating them.

A user's checkpoint may hold a pickled `Embedding`, and with it the objects of this package. So the
names of their classes and attributes are part of the format.
"""
