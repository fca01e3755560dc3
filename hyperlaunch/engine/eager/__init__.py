"""The engine that runs the model itself, under torch's FSDP2."""
