"""What a run trains for: its records, its loss, and the models and the state that the loss needs."""
