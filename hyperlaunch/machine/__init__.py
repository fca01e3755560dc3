"""What this machine has: its cards and its folders."""
