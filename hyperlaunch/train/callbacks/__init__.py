"""What a run does between steps: watching, measuring, saving and evaluating."""
