"""What a run tells its user: the display, the metrics files and the trackers."""
