"""Pictures of graphs, the equations of cells, and plots of what `ts.record` collected."""

from tinygrad_seq.viz.fonts import font_families
from tinygrad_seq.viz.maths.equations import Equations, equations
from tinygrad_seq.viz.pictures import Picture, Walkthrough, draw, step_through
from tinygrad_seq.viz.plots import plot_gates, plot_gradient_norms

__all__ = [
    "Equations",
    "Picture",
    "Walkthrough",
    "draw",
    "equations",
    "font_families",
    "plot_gates",
    "plot_gradient_norms",
    "step_through",
]
