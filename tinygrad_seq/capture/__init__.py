"""Turning a Python function into a graph, by running it.

`trace` records the operations while the function runs on real values. `walk` finds what else the
function can depend on, reading `bytecode` and trusting only the `allowlist`, and leaves `guards`.
What they cannot see is in `doubts`. `copying` makes a copy of a function that is safe to run.
`capturing` joins the trace and the walk, and reuses a trace for as long as its guards hold.
"""
