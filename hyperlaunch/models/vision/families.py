"""What differs between the families whose tower runs apart from the captured step.

Any other family runs as `transformers` wrote it, on the eager engine.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    has_mrope: bool = False
    """A picture's tokens have a row and a column for their position (Wang et al., arXiv:2409.12191)."""
    two_way_layers: tuple[str, ...] = ()
    """The kinds of layer in which a picture's tokens all see each other."""


_QWEN = Family(has_mrope=True)
_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm", "llava", "mistral3"), Family()),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": Family(two_way_layers=("full_attention", "sliding_attention")),
    "gemma4": Family(two_way_layers=("sliding_attention",)),
}


def family_of(config: Any) -> Family | None:
    if config.model_type == "gemma4" and config.text_config.use_bidirectional_attention != "vision":
        return Family()
    return _FAMILIES.get(config.model_type)
