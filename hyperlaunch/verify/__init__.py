"""Compare a layout's loss and gradients with those of one plain process."""
