"""The tokens at which an answer ends: those at which a server would stop the run's export."""

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.hub.model_files import read_json
from hyperlaunch.models.built import BuiltModel


def end_tokens(data: DataConfig, model: BuiltModel) -> list[int]:
    """The tokenizer's, the chat template's and the pretrained model's. Bytes have none."""
    files = find_tokenizer(data, model.pretrained_dir)
    if files.main is None:
        return []
    tokens = load_tokenizer(files).stop_tokens()
    if data.tokenizer is None and model.pretrained_dir is not None:
        config, file = model.hub_config or {}, model.pretrained_dir / "generation_config.json"
        parts = [read_json(file) if file.is_file() else {}, config, config.get("text_config") or {}]
        own: int | list[int] = next(
            (part["eos_token_id"] for part in parts if part.get("eos_token_id") is not None), []
        )
        tokens = [*tokens, *([own] if isinstance(own, int) else own)]
    return list(dict.fromkeys(tokens))
