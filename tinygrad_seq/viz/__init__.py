"""Pictures of graphs, and plots of what `ts.record` collected."""

from tinygrad_seq.viz.pictures import Picture, Walkthrough, draw, step_through

__all__ = ["Picture", "Walkthrough", "draw", "step_through"]
