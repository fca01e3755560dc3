"""Build a model that is not built in: what `model._target_` names, or a pretrained one of `transformers`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.data.scored.backbone import ENCODERS, Backbone
from hyperlaunch.errors import InputError
from hyperlaunch.models import transformers_model
from hyperlaunch.models.built import BuiltModel, TensorSource, copy_computed
from hyperlaunch.models.deferred import construct
from hyperlaunch.models.head import construct_with_head, score_each_token
from hyperlaunch.models.multimodal import is_multimodal
from hyperlaunch.models.vision.forward import take_pictures
from hyperlaunch.models.vision.tower import Tower, construct_with_tower
from hyperlaunch.nn.flex import noting_block_masks
from hyperlaunch.user_code.targets import import_target, last_own_line


def build_custom(
    config: ModelConfig,
    folder: Path | None,
    seed: int,
    seq_len: int,
    search_path: Sequence[str],
    has_pictures: bool = False,
    num_labels: int = 0,
) -> BuiltModel:
    """`folder` is that of `model.pretrained`. With `num_labels`, the model gets a head."""
    if config.target is None:
        given, path = f"model.pretrained={config.pretrained}", "transformers.AutoModelForCausalLM"
    else:
        given, path = f"model._target_={config.target}", config.target
    target = import_target("model._target_", path, search_path if config.target else ())
    if not callable(target) or isinstance(target, nn.Module):
        raise InputError(f"{given} is not a class or a function. Name one that gives an nn.Module.")
    if num_labels and not transformers_model.is_transformers_class(target):
        raise InputError(
            f"{given} is a model of your own, which gets no head from the objective. Give it one yourself, "
            "and name its loss in objective._target_, as examples/reward_model.py does."
        )
    hub_config = None
    try:
        make: Callable[[], Any] = partial(target, **config.args)
        if transformers_model.is_transformers_class(target):
            fields = transformers_model.configure(target, config.args, folder)
            if folder is not None:
                hub_config = transformers_model.config_to_export(folder, fields)
            if num_labels and folder is None and fields.model_type in ENCODERS:
                raise InputError(
                    f"{given} is an encoder, which needs its files. Name it in model.pretrained."
                )
            if num_labels:
                make = partial(construct_with_head, given, fields, num_labels)
            elif has_pictures:
                make = partial(construct_with_tower, given, fields)
            elif config.target is None:
                make = partial(transformers_model.construct_text_model, given, fields)
            else:
                make = partial(transformers_model.construct, target, fields)
        with noting_block_masks():
            module, values = construct(make, seed)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{given}: {last_own_line(error, 'model.args')}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{given} gave a {type(module).__name__}. It must give an nn.Module.")
    stored = () if folder is None else module.state_dict(keep_vars=True)
    for each, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if each not in values and (each not in stored or nn.parameter.is_lazy(tensor)):
            raise InputError(f"{given} leaves {each} without values. Create it in __init__, on the CPU.")

    sources: dict[str, TensorSource] = {each: partial(copy_computed, value) for each, value in values.items()}
    plan = getattr(module, "parallel_plan", None)
    if transformers_model.is_transformers_class(type(module)):
        model: Any = module
        if folder is None or not is_multimodal(hub_config):
            hub_config = hub_config or transformers_model.with_older_rope(model.config.to_diff_dict())
            hub_config = hub_config | {"architectures": [type(module).__name__]}
        backbone = Backbone.in_folder(folder) if num_labels else Backbone()
        transformers_model.prepare(module, min(seq_len, backbone.most_tokens or seq_len))
        if num_labels:
            score_each_token(module, backbone)
    tower = Tower(module) if has_pictures else None
    if tower:
        take_pictures(tower)
    return BuiltModel(module, sources, plan, _vocab_size(module), None, hub_config, tower=tower)


def _vocab_size(module: nn.Module) -> int | None:
    """The model's own word, else the width of its last Linear if an embedding has as many rows."""
    config = getattr(module, "config", None)
    for holder in (module, config, getattr(config, "text_config", None)):
        if isinstance(size := getattr(holder, "vocab_size", None), int):
            return size
    widths = [each.out_features for each in module.modules() if isinstance(each, nn.Linear)]
    rows = [each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)]
    return widths[-1] if widths and rows and widths[-1] == rows[0] else None
