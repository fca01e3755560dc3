"""From a checkpoint to a folder that Hugging Face's libraries load."""
