"""Passes on forward and backward as one graph."""
