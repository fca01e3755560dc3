"""Recurrent layers: what they compute, and where their state starts anew."""
