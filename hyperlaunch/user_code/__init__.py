"""Importing the user's own code, and finding the state that it keeps."""
