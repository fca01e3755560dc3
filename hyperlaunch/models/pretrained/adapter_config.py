"""Translate between PEFT's adapter_config.json and the keys of `lora`. No torch."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hyperlaunch.config.schema.model import LoraConfig
from hyperlaunch.config.values import coerce
from hyperlaunch.errors import InputError
from hyperlaunch.hub.downloads import SMALL_FILES, download
from hyperlaunch.hub.model_files import is_hub_id, read_json, unreadable_weights
from hyperlaunch.models.pretrained.expert_stacks import PARTS

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of each tensor's name
FACTORS = (".lora_A.weight", ".lora_B.weight")
KEY = "lora.init_from"
_GATE_UP = r".*\.gate_up_proj"
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)")

# These fields are honoured, or say nothing about what a trained adapter computes.
_KNOWN = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path", "revision"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "modules_to_tie", "ensure_weight_tying", "trainable_token_indices"),
    *("rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
# These must have one of the values given. Any other field must be empty, also one that PEFT adds later.
_ACCEPTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # The others rewrite the base.
}


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter's folder, and what its config says."""

    folder: Path
    settings: LoraConfig
    base_name: str | None
    keeps_ties: bool
    trained_tokens: dict[str, tuple[int, ...]]  # By the ending of a module's path.


def read_adapter(name_or_folder: str, with_tower: bool = False) -> Adapter:
    """Without `with_tower`, the settings are those of a multimodal model's text model."""
    folder = _find(name_or_folder)
    file = folder / ADAPTER_CONFIG
    content = read_json(file, KEY)
    for field, value in {"peft_type": None, **content}.items():
        if field in _KNOWN or (value in _ACCEPTED[field] if field in _ACCEPTED else not value):
            continue
        raise InputError(
            f"{KEY}: {file} has {field}={json.dumps(value)}, and only plain LoRA of a causal language model "
            "or a classifier can be continued. Merge that adapter with PEFT, and name the result in "
            "model.pretrained."
        )
    names = _tensor_names(folder)
    try:
        base_name = coerce(content.get("base_model_name_or_path"), str | None, "base_model_name_or_path")
        settings, tokens = _settings(content, names, with_tower), _trained_tokens(content)
    except InputError as error:
        raise InputError(f"{KEY}: {file}: {error}") from None
    return Adapter(folder, settings, base_name or None, bool(content.get("ensure_weight_tying")), tokens)


def of_other_parts(tensor_names: Collection[str]) -> set[str]:
    """Those of a multimodal model's adapter that lie outside its text model."""
    others = {name for name in tensor_names if "language_model." not in name}
    if len(others) == len(tensor_names):
        return set()
    return {name for name in others if "lm_head" not in name and not name.endswith("score.weight")}


def pin_adapter(lora: LoraConfig, earlier: LoraConfig | None = None, with_tower: bool = False) -> LoraConfig:
    """`lora` with the settings of `lora.init_from` in the keys that the user left alone.

    A resume takes them from `earlier`, its checkpoint's, and so does not need the adapter's folder.
    """
    if lora.init_from is None:
        return lora
    if earlier is not None and earlier.init_from == lora.init_from and is_pinned(earlier):
        return _defaulting_to(earlier, lora)
    theirs = read_adapter(lora.init_from, with_tower).settings
    pinned = _defaulting_to(theirs, lora)
    for name in ("rank", "gate_up_rank", "alpha", "rank_stabilized"):
        if getattr(pinned, name) != getattr(theirs, name):
            given, found = (json.dumps(getattr(each, name)) for each in (pinned, theirs))
            raise InputError(
                f"lora.{name}={given}, and the adapter in {KEY}={lora.init_from} was made with {found}. "
                f"Use lora.{name}={found}, or remove the key."
            )
    return pinned


def is_pinned(lora: LoraConfig) -> bool:
    """Whether the keys describe the adapters without a look at `lora.init_from`."""
    is_complete = bool(lora.rank and lora.targets) and None not in (lora.alpha, lora.dropout)
    return lora.init_from is None or is_complete


def write_settings(lora: LoraConfig) -> dict[str, Any]:
    """The fields of adapter_config.json that do not depend on the model."""
    alpha, patterns = lora.alpha_or_default, {}
    if rank := lora.gate_up_rank:
        same_scale = alpha * lora.scale / replace(lora, rank=rank, alpha=alpha).scale
        patterns = {"rank_pattern": {_GATE_UP: rank}, "alpha_pattern": {_GATE_UP: same_scale}}
    return patterns | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": lora.dropout or 0.0,
        "use_rslora": lora.rank_stabilized,
        "bias": "none",
        "inference_mode": True,
    }


def _defaulting_to(defaults: LoraConfig, lora: LoraConfig) -> LoraConfig:
    return replace(
        lora,
        rank=lora.rank or defaults.rank,
        gate_up_rank=lora.gate_up_rank or defaults.gate_up_rank,
        alpha=lora.alpha or defaults.alpha,
        rank_stabilized=lora.rank_stabilized or defaults.rank_stabilized,
        dropout=defaults.dropout if lora.dropout is None else lora.dropout,
        targets=lora.targets or defaults.targets,
        also_train=tuple(dict.fromkeys([*defaults.also_train, *lora.also_train])),
    )


def _find(name_or_folder: str) -> Path:
    given, folder = f"{KEY}={name_or_folder}", Path(name_or_folder).expanduser()
    if folder.is_file():
        raise InputError(f"{given} is a file. Name the adapter's folder, such as {folder.parent}.")
    if not folder.is_dir():
        if not is_hub_id(name_or_folder):
            raise InputError(f"{given}: there is no such folder. Name a PEFT adapter's folder or hub id.")
        folder = download(KEY, name_or_folder, None, (*SMALL_FILES, ADAPTER_WEIGHTS))
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{given} has no {ADAPTER_CONFIG}. Name a PEFT adapter. A run goes in checkpoint.init_from, "
            "and a whole model in model.pretrained."
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(
            f"{given} has no {ADAPTER_WEIGHTS}. Save the adapter as safetensors: a .bin file can run code."
        )
    return folder


def _tensor_names(folder: Path) -> list[str]:
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, framework="numpy") as tensors:
            return [name.removeprefix(PREFIX) for name in tensors.keys()]  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError) as error:
        raise unreadable_weights(KEY, folder / ADAPTER_WEIGHTS, error) from None


def _settings(content: dict[str, Any], tensor_names: list[str], with_tower: bool) -> LoraConfig:
    """A field that is left out has PEFT's default."""
    others = of_other_parts(tensor_names)
    names = [name for name in tensor_names if name not in others]
    paths = [name.removesuffix(FACTORS[0]) for name in names if name.endswith(FACTORS[0])]
    if not paths:
        raise InputError(f"{ADAPTER_WEIGHTS} beside it holds no adapter of a Linear. Name another adapter.")
    if (rank := coerce(content.get("r", 8), int, "r")) < 1:
        raise InputError(f"r={rank} is no rank. Save the adapter again.")
    lora = LoraConfig(
        rank=rank,
        alpha=coerce(content.get("lora_alpha", 8), float, "lora_alpha"),
        rank_stabilized=coerce(content.get("use_rslora") or False, bool, "use_rslora"),
        dropout=coerce(content.get("lora_dropout") or 0, float, "lora_dropout"),
        targets=_targets(content, paths),
        also_train=tuple(map(_pattern, _occurring(content, "modules_to_save", names))),
    )
    if with_tower:  # Only whole paths tell the tower's modules from the text model's.
        of_tower = [x.removesuffix(FACTORS[0]) for x in others if x.endswith(FACTORS[0]) and "audio" not in x]
        # Releases of `transformers` differ in what stands around the tower's own name.
        patterns = (re.sub(r"^(?:model\.)?(\w+)\.(?:vision_model\.)?", r"\1*.", x) for x in of_tower)
        lora = replace(
            lora,
            targets=(*_targets(content | {"target_modules": None}, paths), *sorted(patterns)),
            also_train=tuple(map(_pattern, _occurring(content, "modules_to_save", tensor_names))),
        )
    gate_up_rank = 2 * rank if any(map(_OF_ONE_EXPERT.fullmatch, paths)) else _gate_up_rank(content, lora)
    is_used = any(target.endswith("gate_up_proj") for target in lora.targets)
    return replace(lora, gate_up_rank=gate_up_rank if is_used else None)


def _targets(content: dict[str, Any], paths: list[str]) -> tuple[str, ...]:
    """Patterns for the modules and the stacks of experts that have factors under these paths."""
    parameters = coerce(content.get("target_parameters"), tuple[str, ...], "target_parameters")
    if other := [x for x in parameters if not f".{x}".endswith((*PARTS, ".gate.weight", ".router.weight"))]:
        raise InputError(
            f"target_parameters has {other[0]}, and only routers and the experts' {', '.join(PARTS)} can "
            "be adapted. Merge that adapter with PEFT, and name the result in model.pretrained."
        )
    targets, has_gate = [], any(path.endswith((".gate_proj", ".w1")) for path in paths)
    stack_of = {part: stack for stack in PARTS for parts in PARTS[stack] for part in parts}
    if has_gate:
        stack_of |= {part: "gate_up_proj" for parts in PARTS["gate_up_proj"] for part in parts}
    for path in (path.removesuffix(".base_layer") for path in paths):
        if found := _OF_ONE_EXPERT.fullmatch(path):
            targets.append(f"{found[1]}.{stack_of.get(found[2], found[2])}")
        elif path.endswith(".experts"):
            stacks = (f"{path}.{stack}" for stack in PARTS)
            targets += [x for x in stacks if any(f".{x}".endswith(f".{entry}") for entry in parameters)]
        else:
            targets.append(path)
    # Names within a block, where they say it all, also reveal a model that has more blocks than the adapter.
    modules = content.get("target_modules") or []
    is_narrowed = content.get("exclude_modules") or content.get("layers_to_transform") not in (None, [])
    entries = [*modules, *parameters] if isinstance(modules, list) and not is_narrowed else None
    if entries and not any(part.isdigit() for entry in entries for part in str(entry).split(".")):
        targets = [re.sub(r"^.*?\.\d+\.", "", target) for target in targets]
    return tuple(sorted(set(map(_pattern, targets))))


def _pattern(path: str) -> str:
    """One that matches the module in each class and each release of `transformers`."""
    path = re.sub(r"^.*language_model\.(?=lm_head)", "", path)
    return re.sub(r"^.*language_model\.(model\.)?", "*model.", path).replace("block_sparse_moe", "*")


def _gate_up_rank(content: dict[str, Any], lora: LoraConfig) -> int | None:
    """PEFT doubles the rank and the alpha of the experts' gate and up projections, which are one matrix."""
    found = {}
    for field, default in (("rank_pattern", lora.rank), ("alpha_pattern", lora.alpha)):
        values = coerce(content.get(field), dict[str, float], field)
        if values.keys() - {_GATE_UP, "gate_up_proj"}:
            raise _differs_by_module(field, content)
        found[field] = next(iter(values.values()), default)
    own = replace(lora, rank=max(int(found["rank_pattern"] or 0), 1), alpha=found["alpha_pattern"])
    if not math.isclose(own.scale, lora.scale):
        raise _differs_by_module("alpha_pattern", content)
    return None if own.rank == lora.rank else own.rank


def _differs_by_module(field: str, content: dict[str, Any]) -> InputError:
    return InputError(
        f"with {field}={json.dumps(content.get(field))}, ranks or scales differ by module, which cannot be "
        "continued. Merge that adapter with PEFT, and name the result in model.pretrained."
    )


def _trained_tokens(content: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    field = "trainable_token_indices"
    given = content.get(field) or {}
    by_module = given if isinstance(given, dict) else {"": given}
    return {path: coerce(tokens, tuple[int, ...], field) for path, tokens in by_module.items()}


def _occurring(content: dict[str, Any], field: str, names: Collection[str]) -> list[str]:
    """The entries of a field that are part of one of `names`. PEFT ignores the others."""
    entries = coerce(content.get(field), tuple[str, ...], field)
    return sorted({entry for entry in entries if any(f".{entry}." in f".{name}." for name in names)})
