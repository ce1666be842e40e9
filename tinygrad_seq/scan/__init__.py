"""Running a step along time: the plain loop that defines it, and the choice to compile it."""

from tinygrad_seq.compiler.sweep import sweep
from tinygrad_seq.ops import bulk as _formulas
from tinygrad_seq.ops import sweeps as _sweeps
from tinygrad_seq.scan.bulk import accelerate

_formulas.accelerator, _sweeps.sweeper = accelerate, sweep
