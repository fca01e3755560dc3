"""Passes on the forward graph, which holds the ops that the model called."""
