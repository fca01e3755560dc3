"""From a run's keys to a module without memory, and a function that fills any box of its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hyperlaunch.config.job import ModelSpec
from hyperlaunch.config.schema.model import LoraConfig, ModelConfig
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import CONFIG, resolve_pretrained
from hyperlaunch.models import llama, shift
from hyperlaunch.models.built import BuiltModel, TensorSource, copy_computed
from hyperlaunch.models.custom_model import build_custom
from hyperlaunch.models.head import LlamaWithHead, config_with_head, head_modules, head_tensors
from hyperlaunch.models.layers import initial_moments
from hyperlaunch.models.lora import adapters, add_lora
from hyperlaunch.models.multimodal import is_multimodal
from hyperlaunch.models.pretrained.adapter_config import is_pinned, pin_adapter
from hyperlaunch.models.pretrained.adapter_weights import another_base
from hyperlaunch.models.pretrained.config import builtin_shape, read_config, write_shape
from hyperlaunch.models.pretrained.weights import HubWeights
from hyperlaunch.models.quantize import mark_quantized
from hyperlaunch.models.random_weights import fill_each_normal, fill_normal
from hyperlaunch.models.token_rows import TokenRows, frozen_tables, with_token_rows
from hyperlaunch.models.trainable import freeze
from hyperlaunch.models.vocabulary import grow_vocabulary
from hyperlaunch.nn.experts.stacked import BIAS


def build_model(spec: ModelSpec, weights: bool = True) -> BuiltModel:
    """Without `weights`, pretrained ones are neither downloaded nor checked, and cannot be filled."""
    config, seed, seq_len = spec.config, spec.seed, spec.seq_len
    folder = None
    if config.pretrained is not None:
        folder = resolve_pretrained(config.pretrained, weights, config.revision)
    if shape := builtin_shape(config, folder, seq_len):
        built = _build_builtin(shape, folder, seed, seq_len, len(spec.labels))
    else:
        has_pictures = bool(spec.data.pictures)
        built = build_custom(config, folder, seed, seq_len, spec.search_path, has_pictures, len(spec.labels))
    if spec.labels:
        hub_config = config_with_head(built.hub_config, spec.labels, built.module)
        built = replace(built, hub_config=hub_config, labels=spec.labels)
    if folder is not None:
        built = _with_pretrained(built, folder, weights)
    if spec.data.add_tokens:
        tokenizer = load_tokenizer(find_tokenizer(spec.data, folder))
        added = tuple(tokenizer.specials[token] for token in spec.data.add_tokens)
        built = replace(grow_vocabulary(built, tokenizer.size), added_tokens=added)
    lora = spec.lora if is_pinned(spec.lora) else pin_adapter(spec.lora, with_tower=bool(built.tower))
    if lora.rank:  # The factors that lora.init_from has for the tower count, even if they do not train.
        with _without_tower(built, unless=config.train_vision or lora.init_from is not None):
            built = _with_lora(built, lora, seed)
    if built.tower and not config.train_vision:
        built.tower.freeze()
    freeze(built.module, config.freeze)
    if built.tower and not built.tower.trains:
        if config.train_vision:
            raise InputError(
                "model.train_vision=true, and lora.targets or model.freeze leaves the tower nothing to "
                f"train. Its parts are {', '.join(built.tower.parts())}. Name one, or use false."
            )
        built.tower.eval()
    built = with_token_rows(built, TokenRows().extended(built.added_tokens, frozen_tables(built)))
    if config.quantize:
        with _without_tower(built):
            built = replace(built, notes=(*built.notes, mark_quantized(built.module, config.quantize)))
    return built


@contextmanager
def _without_tower(built: BuiltModel, unless: bool = False) -> Iterator[None]:
    if built.tower is None or unless:
        yield
        return
    try:
        with built.tower.hidden():
            yield
    except InputError as error:
        hint = " The tower is left out, unless model.train_vision=true." if "matches no" in str(error) else ""
        raise InputError(f"{error}{hint}") from None


def _build_builtin(
    shape: ModelConfig, folder: Path | None, seed: int, seq_len: int, num_labels: int
) -> BuiltModel:
    with torch.device("meta"):
        if num_labels:
            module: torch.nn.Module = LlamaWithHead(shape, num_labels)
        else:
            module = llama.Llama(shape) if shape.has_attention else shift.ShiftModel(shape)
    sources: dict[str, TensorSource] = {
        name: _drawn(seed, name, parameter.shape, *initial_moments(shape, name))
        for name, parameter in module.named_parameters()
    }
    sources |= {
        name: _drawn(seed, name, x.shape, 0.0, 0.0)
        for name, x in module.named_buffers()
        if name.endswith(BIAS)
    }
    if shape.has_attention:
        sources["model.frequencies"] = partial(copy_computed, partial(llama.rotary_frequencies, shape))
    plan = llama.parallel_plan(shape) if shape.has_attention else shift.PARALLEL_PLAN
    if num_labels:
        del plan["lm_head"]
    hub_config = write_shape(shape, seq_len) if folder is None else read_config(folder)
    return BuiltModel(module, sources, plan, shape.vocab_size, shape, hub_config)


def _drawn(seed: int, name: str, shape: torch.Size, mean: float, std: float) -> TensorSource:
    is_stack = len(shape) == 3 and "experts." in name
    return partial(fill_each_normal if is_stack else fill_normal, seed, name, shape, mean, std)


def _with_pretrained(built: BuiltModel, folder: Path, weights: bool) -> BuiltModel:
    saved = built.module.state_dict()
    sources = {name: source for name, source in built.sources.items() if name not in saved}
    notes, hub_config, head = [], built.hub_config, head_tensors(built.module)
    pretrained = HubWeights(folder, built.module, is_multimodal(hub_config), head) if weights else None
    if pretrained is not None:
        new = [name for name in head if name not in pretrained.stored_as]
        sources |= {
            name: built.sources[name] if name in new else partial(pretrained.fill, name) for name in saved
        }
        if new:
            layers = ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in new))
            notes.append(f"The pretrained model has no fitting head, so a new run draws {layers}.")
        elif head:
            notes.append("The pretrained model has a fitting head, from which a new run starts.")
    if pretrained is not None and (ignored := pretrained.ignored):
        notes.append(
            f"{type(built.module).__name__} has no use for {len(ignored)} stored tensors, such as "
            f"{ignored[0]}. They do not train, and an export copies them."
        )
    if pretrained is not None and (quantized := list(pretrained.files.quantized.values())):
        notes.append(
            f"{len(quantized)} of the stored tensors are in the format of {quantized[0].format}. They are "
            "expanded as they are read, and stay so unless model.quantize is set."
        )
    if hub_config and hub_config.get("auto_map"):
        notes.append(
            f"{folder / CONFIG} has an auto_map, whose code is not run. The model is the standard "
            f"{hub_config.get('model_type')}, as in transformers without trust_remote_code."
        )
        hub_config = {name: value for name, value in hub_config.items() if name != "auto_map"}
    built = replace(built, sources=sources, hub_config=hub_config, notes=tuple(notes))
    return replace(built, pretrained_dir=folder, pretrained=pretrained)


def _with_lora(built: BuiltModel, lora: LoraConfig, seed: int) -> BuiltModel:
    try:
        moments = add_lora(
            built.module, replace(lora, also_train=lora.also_train + head_modules(built.module))
        )
    except InputError as error:
        if lora.init_from is None:
            raise
        raise another_base(lora.init_from, str(error).partition(". ")[0].rstrip(".")) from None
    sources = dict(built.sources)
    for name, (mean, std) in moments.items():
        sources[name] = _drawn(seed, name, built.module.get_parameter(name).shape, mean, std)
    notes = built.notes
    if lora.dropout and any(not adapter.is_of_layer for adapter in adapters(built.module).values()):
        notes += (
            "lora.dropout does not reach the adapters of routed experts, which PEFT runs without any too.",
        )
    return replace(built, sources=sources, lora=lora, notes=notes)
