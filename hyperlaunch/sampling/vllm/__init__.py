"""Sampling on a stock vLLM server."""
