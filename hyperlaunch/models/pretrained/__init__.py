"""Hugging Face folders: their files, their configs and their weights, for models and for adapters."""
