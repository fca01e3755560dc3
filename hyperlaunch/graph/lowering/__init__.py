"""The kernels behind attention, the loss and random numbers."""
