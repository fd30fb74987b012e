"""Measures Budwood beside its peers. docs/benchmarks.md has the methods and the figures."""
