"""Mixtures of experts, as plain single-device code that is captured as one op."""
