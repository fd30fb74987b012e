"""Runs whose trials have parameter servers. These need torch, and have seeds of their own.

The coordinator, the other servers and the workers are the real ones, with real tables and tensors.
Only their connections, their disk and autograd are stood in for.
"""
