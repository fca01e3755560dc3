"""The step graph: its ops, collectives and labels, and the rules that it keeps."""
