"""What runs a step on a rank's shards: the captured graph, or the model itself."""
