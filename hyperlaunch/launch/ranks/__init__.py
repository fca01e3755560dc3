"""The rank processes of one machine, and what their launcher learns from them."""
