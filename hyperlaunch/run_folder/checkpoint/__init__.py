"""The format of a checkpoint, and writing, finding and reading one."""
