"""All that a run keeps: its lock, checkpoints, logs and records."""
