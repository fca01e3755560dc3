"""The work of the stand-in's kernels, done on the CPU in the very bytes that they were given."""
