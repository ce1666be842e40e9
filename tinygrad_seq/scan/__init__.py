"""Running a step along time: the plain loop that defines it, and the choice to compile it."""
