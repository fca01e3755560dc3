# Put a head on the model, and learn to give the chosen answer of a pair the higher score.
kind: reward
