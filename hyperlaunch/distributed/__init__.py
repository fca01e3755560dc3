"""The ranks of a run, their devices, and what carries tensors between them."""
