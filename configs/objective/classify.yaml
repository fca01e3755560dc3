# Put a head on the model, and learn to sort texts into classes.
kind: classify
