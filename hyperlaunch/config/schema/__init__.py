"""The keys of a run, as frozen sections."""
