"""Finding the files and data sets that a run names, and reading each format."""
