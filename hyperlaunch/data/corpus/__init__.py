"""Text and records, tokenized once into the cache and packed into sequences."""
