"""Layers and weights that a plain model may use, and that the compiler knows."""
