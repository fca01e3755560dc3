"""The engine that runs a captured step."""
