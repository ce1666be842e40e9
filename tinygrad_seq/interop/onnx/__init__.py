"""Export to ONNX, with free time and batch axes.

A module's Python sees plain numbers for its sizes, so one trace would bake them in. The module is
therefore traced at several sizes, and the traces are merged:

    signature   the graph's inputs, and which of their axes are free
    tracing     one call as a graph, in which each scan is one node
    steps       the body of each such node, for the whole batch
    primitives  the ONNX operators for each of our primitives
    draft       the ONNX nodes of one trace, with its constants kept apart
    sizes       the constants that differ between drafts, as formulas of the sizes
    comparison  the finished graph, run beside the module
    export      all of these in turn
"""
