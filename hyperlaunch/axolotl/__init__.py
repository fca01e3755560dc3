"""Translate an axolotl recipe. The names and the defaults are those of axolotl 0.21."""
