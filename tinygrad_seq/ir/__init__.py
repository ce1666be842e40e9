"""The graph that is traced, transformed and compiled, in which a scan is one operation."""
