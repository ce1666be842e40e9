"""Pictures of graphs, and plots of what `ts.record` collected."""

from tinygrad_seq.viz.pictures import Picture, Walkthrough, draw, step_through
from tinygrad_seq.viz.plots import plot_gates, plot_gradient_norms

__all__ = ["Picture", "Walkthrough", "draw", "plot_gates", "plot_gradient_norms", "step_through"]
