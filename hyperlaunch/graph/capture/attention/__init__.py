"""Find attention in a captured graph, however the model wrote it, and give it one description."""
