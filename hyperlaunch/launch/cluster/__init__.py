"""Runs on several machines: the rendezvous, Slurm and Docker compose."""
