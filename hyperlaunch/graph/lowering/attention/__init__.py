"""The kernels behind `ops.attend`. In this package, tensors are [batch, tokens, heads, width]."""
