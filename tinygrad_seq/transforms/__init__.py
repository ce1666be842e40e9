"""Transformations from graph to graph: `reverse` mode, `forward` mode and `batching`.

Each turns a scan into other scans, so they compose, and the compiler sees only one kind of loop.
`derivatives` and `vmap` are what users call, and `staging` gets them their graphs.
"""
