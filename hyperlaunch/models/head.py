"""Models with a head in place of the output layer. They map tokens to scores of [rows, tokens, labels].

`transformers` picks one token of each row and scores that, so a row can hold only one text. Here every token
gets the scores that it would have if it were picked, and the loss does the picking. Texts then pack and
shard as any documents do. The head costs a decoder next to nothing, and BERT a hundredth of its work.

Each such module lists the paths of its head in `head_modules`.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.config.schema.objective import REWARD
from hyperlaunch.data.scored.backbone import ENCODERS, Backbone
from hyperlaunch.errors import InputError
from hyperlaunch.models.llama import Decoder
from hyperlaunch.models.multimodal import keep_text_model
from hyperlaunch.models.transformers_model import construct

_SCORE = "score"  # a decoder's head
_FAMILIES = {"deepseek_v3": "DeepseekV3", "qwen3_moe": "Qwen3Moe"}  # Other built-in ones only get a capital.


def head_modules(model: nn.Module) -> tuple[str, ...]:
    """Empty for a model without a head."""
    return getattr(model, "head_modules", ())


def head_tensors(model: nn.Module) -> list[str]:
    prefixes = tuple(f"{path}." for path in head_modules(model))
    return [name for name in model.state_dict() if name.startswith(prefixes)]


def label_fields(labels: Sequence[str]) -> dict[str, Any]:
    """Those of a config.json. A pipeline gives a reward as it is only if the config says regression."""
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {name: number for number, name in enumerate(labels)},
        "problem_type": "regression" if tuple(labels) == REWARD else "single_label_classification",
    }


def config_with_head(
    config: dict[str, Any] | None, labels: Sequence[str], model: nn.Module
) -> dict[str, Any] | None:
    """The config.json of the same model with a head. None if `transformers` has no such class."""
    if config is None or config["model_type"] == "glm4_moe":
        return None
    kept = {name: value for name, value in config.items() if name not in ("num_labels", "_num_labels")}
    name = type(model).__name__
    if isinstance(model, LlamaWithHead):
        family = _FAMILIES.get(config["model_type"], config["model_type"].capitalize())
        name = f"{family}ForSequenceClassification"
    return kept | label_fields(labels) | {"architectures": [name]}


class LlamaWithHead(nn.Module):
    base_model_prefix, head_modules = "model", (_SCORE,)

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        super().__init__()
        self.model = Decoder(config)
        self.score = nn.Linear(config.dim, num_labels, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        return self.score(self.model(tokens, positions))


def construct_with_head(given: str, config: Any, num_labels: int) -> Any:
    """The family's class for sequence classification. `given` is the key that names the model."""
    import transformers

    refusal = InputError(
        f"{given} has the model_type {config.model_type}, which cannot get a head here. Name a decoder that "
        f"AutoModelForSequenceClassification loads, or one of these encoders: {', '.join(ENCODERS)}."
    )
    is_encoder = config.model_type in ENCODERS
    has_class = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if not has_class or config.is_encoder_decoder or (is_encoder and getattr(config, "is_decoder", False)):
        raise refusal
    config.num_labels = num_labels
    model = construct(transformers.AutoModelForSequenceClassification, config)
    body = model.base_model
    paths = [name for name, part in model.named_children() if part is not body and list(part.parameters())]
    if not is_encoder and paths != [_SCORE]:
        raise refusal
    if _has_pooler(model):  # Some checkpoints lack it, and in the others it has learned another task.
        paths.append(f"{model.base_model_prefix}.pooler")
    model.head_modules = tuple(paths)
    keep_text_model(model)
    return model


def score_each_token(model: Any, backbone: Backbone) -> None:
    """Give a model from `construct_with_head` its forward. `prepare` has been called."""
    if not backbone.is_encoder:
        model.forward = lambda tokens: model.score(model.base_model(tokens)[0])
        return

    def forward(tokens: Tensor, token_types: Tensor | None = None) -> Tensor:
        types = {} if token_types is None else {"token_type_ids": token_types}
        return type(model).forward(model, tokens, **types).logits

    body, num_heads = model.base_model, None
    if getattr(model.config, "classifier_pooling", None) == "mean":
        model.config.classifier_pooling, num_heads = "cls", model.config.num_attention_heads
    (body.encoder if _has_pooler(model) else body).register_forward_hook(partial(_as_first_token, num_heads))
    if "position_ids" in inspect.signature(body.embeddings.forward).parameters:
        body.embeddings.register_forward_pre_hook(partial(_with_positions, backbone), with_kwargs=True)
    model.forward = forward


def _has_pooler(model: Any) -> bool:
    return getattr(model.base_model, "pooler", None) is not None


def _as_first_token(num_heads: int | None, _module: nn.Module, _args: Any, output: Any) -> None:
    """The head reads `hidden[:, 0]`. From [rows, 1, tokens, width], that gives it every token."""
    hidden = output.last_hidden_state
    if num_heads is not None:
        hidden = _mean_of_text(hidden, num_heads)
    output.last_hidden_state = hidden[:, None]


def _mean_of_text(hidden: Tensor, num_heads: int) -> Tensor:
    """As attention that weighs all keys alike, because packing and sharding know how to confine that."""
    values = hidden.unflatten(-1, (num_heads, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(0 * values, values, values).transpose(1, 2).flatten(2)


def _with_positions(backbone: Backbone, embeddings: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Positions that packing can restart, which RoBERTa's count of the tokens so far is not.

    A sequence may be longer than the table. No text is, so only the padding reaches its end.
    """
    call = inspect.signature(embeddings.forward).bind(*args, **kwargs)
    tokens, most = call.arguments["input_ids"], backbone.most_tokens or 1
    places = torch.arange(tokens.shape[1], device=tokens.device).clamp(max=most - 1)
    call.arguments["position_ids"] = (places + backbone.first_position)[None]
    return call.args, call.kwargs
