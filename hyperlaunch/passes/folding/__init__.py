"""Lowering a few blocks for all that are alike."""
