"""Texts that a model with a head scores as a whole: labelled ones, and the pairs of a reward model."""
