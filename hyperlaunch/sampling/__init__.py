"""Sampling answers from the model that is being trained."""
