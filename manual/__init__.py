"""Writes the generated pages of the manual: docs/reference/api, and the lists of pages."""
