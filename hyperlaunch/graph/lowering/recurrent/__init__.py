"""The kernels of recurrent layers."""
