"""The kernels behind `ops.attend`. In this package, heads come after the tokens: [batch, tokens, heads, width]."""
