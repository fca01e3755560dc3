"""Questions about a graph: costs, saved values, timelines and deadlocks."""
