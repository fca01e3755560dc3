"""What training minimizes, as plain single-device code that is captured with the model."""
