"""What the fields of a record mean, and what the user should hear of them."""
