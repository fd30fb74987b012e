"""Each case written for each tool: `python -m benchmarks.tools.TOOL CASE [VARIANT]`."""
