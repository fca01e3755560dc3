"""Gemma 3n's mixing of residual streams, without the clipping that only its training mode has.

That clips two small matrices to 120: one in place, and one past LoRA's adapter. Inference clips neither, so
without it the model that trains is the one that is served.
"""

import copy
from typing import Any


def without_clipping(altup: Any) -> None:
    """For a `Gemma3nTextAltUp`."""
    altup.config = copy.copy(altup.config)
    vars(altup.config)["altup_coef_clip"] = None
