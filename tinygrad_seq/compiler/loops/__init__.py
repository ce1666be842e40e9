"""From a graph to loops over memory."""
