"""Pictures in the data: decoding them, the model's processor, and where the corpus keeps them."""
