"""Parts of `transformers` that cannot be captured as they are written, or that do needless work."""
