"""Trials that are programs, in any language."""
