"""From a run's keys to a module without memory, and a function that fills any box of its tensors."""

import sysconfig
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.boxes import copy_box
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.targets import import_target
from hyperlaunch.errors import InputError
from hyperlaunch.models import llama, shift, transformers_model
from hyperlaunch.models.deferred import construct
from hyperlaunch.models.hub.config import FAMILIES, read_config, read_shape, write_shape
from hyperlaunch.models.hub.files import resolve_pretrained
from hyperlaunch.models.hub.weights import HubWeights
from hyperlaunch.models.layers import initial_moments
from hyperlaunch.models.lora import add_lora
from hyperlaunch.models.random_weights import fill_normal
from hyperlaunch.models.trainable import freeze

_BoxWriter = Callable[[tuple[int, ...], Tensor], None]  # `BuiltModel.fill`, for one name


@dataclass(frozen=True)
class BuiltModel:
    module: nn.Module  # On the meta device.
    sources: dict[str, _BoxWriter]
    parallel_plan: dict[str, str] | None
    vocab_size: int | None
    shape: ModelConfig | None = None  # None for the user's own model.
    hub_config: dict[str, Any] | None = None  # What `transformers` needs to load the weights, if it can.
    pretrained_dir: Path | None = None

    def fill(self, name: str, offsets: tuple[int, ...], out: Tensor) -> None:
        """Write the box of a parameter or buffer that starts at `offsets` and has the shape of `out`."""
        self.sources[name](offsets, out)


def build_model(run: Run, weights: bool = True) -> BuiltModel:
    """Without `weights`, pretrained ones are neither downloaded nor checked, and cannot be filled."""
    config = run.model
    folder = None
    if config.pretrained is not None:
        folder = resolve_pretrained(config.pretrained, weights, config.revision)
    built = _build_builtin(run, folder) if config.target is None else _build_own(run, config.target, folder)
    module, sources = built.module, dict(built.sources)
    if folder is not None:
        stored = HubWeights(folder, module) if weights else None
        for name in module.state_dict():
            sources.pop(name, None)
            if stored is not None:
                sources[name] = partial(stored.fill, name)
    if run.lora.rank:
        for name, moments in add_lora(module, run.lora).items():
            sources[name] = partial(
                fill_normal, run.run.seed, name, module.get_parameter(name).shape, *moments
            )
    freeze(module, config.freeze)
    return replace(built, sources=sources, pretrained_dir=folder)


def _copy_computed(compute: Callable[[], Tensor], offsets: tuple[int, ...], out: Tensor) -> None:
    if out.numel():
        copy_box(compute(), offsets, out)


def _build_builtin(run: Run, folder: Path | None) -> BuiltModel:
    shape = run.model if folder is None else read_shape(folder, run.train.seq_len)
    with torch.device("meta"):
        module = llama.Llama(shape) if shape.has_attention else shift.ShiftModel(shape)
    sources: dict[str, _BoxWriter] = {
        name: partial(fill_normal, run.run.seed, name, parameter.shape, *initial_moments(shape, name))
        for name, parameter in module.named_parameters()
    }
    if shape.has_attention:
        sources["model.frequencies"] = partial(_copy_computed, partial(llama.rotary_frequencies, shape))
    plan = llama.PARALLEL_PLAN if shape.has_attention else shift.PARALLEL_PLAN
    hub_config = write_shape(shape, run.train.seq_len) if folder is None else read_config(folder)
    return BuiltModel(module, sources, plan, shape.vocab_size, shape, hub_config)


def _build_own(run: Run, name: str, folder: Path | None) -> BuiltModel:
    given, target = f"model._target_={name}", import_target("model._target_", name, run.search_path)
    if not callable(target) or isinstance(target, nn.Module):
        raise InputError(f"{given} is not a class or a function. Name one that gives an nn.Module.")
    try:
        make: Callable[[], Any] = partial(target, **run.model.args)
        if transformers_model.is_transformers_class(target):
            if folder is not None:
                read_config(folder)
            make = transformers_model.constructor(target, run.model.args, folder)
        module, values = construct(make, run.run.seed)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{given}: {_describe(error)}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{given} gave a {type(module).__name__}. It must give an nn.Module.")
    stored = () if folder is None else module.state_dict(keep_vars=True)
    for each, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if each not in values and (each not in stored or nn.parameter.is_lazy(tensor)):
            raise InputError(f"{given} leaves {each} without values. Create it in __init__, on the CPU.")

    sources: dict[str, _BoxWriter] = {each: partial(_copy_computed, value) for each, value in values.items()}
    plan, hub_config = getattr(module, "parallel_plan", None), None
    if transformers_model.is_transformers_class(type(module)):
        model: Any = module
        hub_config = {**model.config.to_diff_dict(), "architectures": [type(module).__name__]}
        transformers_model.prepare(module, run.train.seq_len)
        plan = plan or (llama.PARALLEL_PLAN if hub_config.get("model_type") in FAMILIES else None)
    return BuiltModel(module, sources, plan, _vocab_size(module), None, hub_config)


def _describe(error: Exception) -> str:
    """The error, with the last line of the user's own code that led to it."""
    libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parent), "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    text = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
    return f"{frames[-1].filename}:{frames[-1].lineno}: {text}" if frames else f"{text}. Check model.args."


def _vocab_size(module: nn.Module) -> int | None:
    """The model's own word, else the width of its last Linear if an embedding has as many rows."""
    for holder in (module, getattr(module, "config", None)):
        if isinstance(size := getattr(holder, "vocab_size", None), int):
            return size
    widths = [each.out_features for each in module.modules() if isinstance(each, nn.Linear)]
    rows = [each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)]
    return widths[-1] if widths and rows and widths[-1] == rows[0] else None
