"""Passes on the program that a rank runs."""
