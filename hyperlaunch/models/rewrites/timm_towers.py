"""Build a multimodal model without `timm`. Gemma 3n's tower for pictures needs it, and text does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch


@contextmanager
def without_timm_towers() -> Iterator[None]:
    """Unless `timm` is installed, a model that is built meanwhile gets an empty one for each such tower."""
    from transformers import AutoModel, PreTrainedModel
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    if find_spec("timm") is not None:
        yield
        return
    build = AutoModel.from_config

    def from_config(config: Any, **options: Any) -> Any:
        if MODEL_MAPPING_NAMES.get(config.model_type) != "TimmWrapperModel":
            return build(config, **options)
        return PreTrainedModel(config)

    with patch.object(AutoModel, "from_config", from_config):
        yield
