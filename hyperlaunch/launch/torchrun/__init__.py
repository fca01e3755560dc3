"""Run as one rank of a torchrun, with no launcher of our own."""
