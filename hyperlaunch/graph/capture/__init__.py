"""From a model to its forward graph."""
