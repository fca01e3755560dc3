"""Models of `transformers` that take pictures: their tower, and how its features reach the text model."""
