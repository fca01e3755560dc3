"""Write a run's newest checkpoint as a Hugging Face folder, one file of weights at a time."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from hyperlaunch.checkpoint.provenance import code_changes
from hyperlaunch.checkpoint.read import Reader, open_weights
from hyperlaunch.checkpoint.revisions import pin_revisions
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.export.tokenizer import stop_tokens, write_tokenizer
from hyperlaunch.models.build import BuiltModel, build_model
from hyperlaunch.models.hub.files import CONFIG, INDEX, WEIGHTS, read_json
from hyperlaunch.models.hub.weights import saved_names
from hyperlaunch.models.lora import LoraLinear

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHARD_BYTES = 2**31


def export(run_dir: str | Path, out_dir: str | Path, dtype: str | None = None) -> None:
    """`dtype` is a key of DTYPES, or None for the precision that the run trained in."""
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"{dtype} is not a type to export in. Use one of {', '.join(DTYPES)}.")
    out = Path(out_dir)
    _refuse_occupied(out)
    saved = open_weights(run_dir)
    # The run folder's config may be that of a later launch that saved nothing.
    stored = load_run(saved.folder)
    run = pin_revisions(stored, None)
    model, dtype = build_model(run, weights=False), dtype or saved.progress.precision
    _refuse_changed(model.module, saved)
    for line in (*_unknown_commits(stored, run), *code_changes(run, saved.folder, loaded_only=True)):
        print(line)

    # Files appear only when all are whole, and the config last: half an export never loads.
    staging, is_new = out / ".partial", not out.exists()
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Name another folder.") from None
    try:
        _write_configs(run, model, DTYPES[dtype], staging)
        _write_weights(model.module, saved, DTYPES[dtype], staging)
        for file in sorted(staging.iterdir(), key=lambda file: file.name == CONFIG):
            file.rename(out / file.name)
    except (OSError, SafetensorError) as error:
        raise HyperlaunchError(
            f"The export to {out} failed: {error}. Check the space on that disk."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                out.rmdir()
    note = "" if model.hub_config else " It has no config.json: transformers has no class for this model."
    print(f"Exported step {saved.step} to {out} in {dtype}.{note}")


def _refuse_occupied(out: Path) -> None:
    try:
        is_occupied = out.exists() and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Name another folder.") from None
    if is_occupied:
        raise InputError(f"{out} exists and is not an empty folder. Remove it, or name another.")


def _refuse_changed(module: nn.Module, saved: Reader) -> None:
    state = module.state_dict()
    shapes = {names[0]: tuple(state[names[0]].shape) for names in saved_names(module)}
    if different := shapes.items() ^ saved.shapes.items():
        raise InputError(
            f"The run's model no longer matches {saved.folder}, at {min(different)[0]}. Restore the code "
            "or the pretrained folder that the run trained with."
        )


def _unknown_commits(stored: Run, pinned: Run) -> list[str]:
    """Release 0.1.0 stored none."""
    revisions = (
        (stored.model.pretrained, stored.model.revision, pinned.model.revision),
        (stored.data.tokenizer, stored.data.tokenizer_revision, pinned.data.tokenizer_revision),
    )
    return [
        f"The checkpoint does not say which commit of {name} it started from. The export takes {used}."
        for name, known, used in revisions
        if known != used
    ]


def _write_configs(run: Run, model: BuiltModel, dtype: torch.dtype, folder: Path) -> None:
    token_ids = write_tokenizer(run, model, folder)
    if model.hub_config is None:
        return
    name, stops = str(dtype).removeprefix("torch."), stop_tokens(run, model)
    # transformers 5 reads `dtype`; earlier releases, and most servers, read `torch_dtype`.
    configs = {CONFIG: model.hub_config | {"dtype": name, "torch_dtype": name}}
    if model.pretrained_dir and (generation := model.pretrained_dir / "generation_config.json").is_file():
        configs[generation.name] = read_json(generation)
    for file, config in configs.items():
        _write_json(folder / file, _stopping_at(stops, config | token_ids))


def _stopping_at(tokens: list[int], config: dict[str, Any]) -> dict[str, Any]:
    ends = config.get("eos_token_id")
    ends = [ends] if isinstance(ends, int) else ends or []
    missing = [token for token in tokens if token not in ends]
    return config | {"eos_token_id": [*ends, *missing]} if missing else config


def _write_weights(module: nn.Module, saved: Reader, dtype: torch.dtype, folder: Path) -> None:
    state = module.state_dict(keep_vars=True)
    adapted = {
        f"{name}.weight": each for name, each in module.named_modules() if isinstance(each, LoraLinear)
    }
    adapters = {id(tensor) for each in adapted.values() for tensor in (each.lora_a, each.lora_b)}
    names = [names[0] for names in saved_names(module) if id(state[names[0]]) not in adapters]
    dtypes = {
        name: dtype if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor.dtype
        for name, tensor in state.items()
    }

    def read(name: str, wanted: torch.dtype) -> Tensor:
        tensor = torch.empty(state[name].shape, dtype=wanted)
        saved.fill(name, (0,) * tensor.ndim, tensor)
        return tensor

    def final(name: str) -> Tensor:
        if name in adapted:
            a, b = (read(name.removesuffix("weight") + part, torch.float32) for part in ("lora_a", "lora_b"))
            tensor = read(name, torch.float32).addmm_(b, a, alpha=adapted[name].lora_scale).to(dtype)
        else:
            tensor = read(name, dtypes[name])
        if tensor.dtype == torch.float16 and tensor.isinf().any():
            raise InputError(f"{name} has values beyond the range of fp16. Use --dtype bf16.")
        return tensor

    sizes = {name: state[name].numel() * dtypes[name].itemsize for name in names}
    shards, places = _split(sizes), dict[str, str]()
    for number, shard in enumerate(shards, start=1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: final(name) for name in shard}, folder / file, {"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask.
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


def _split(sizes: dict[str, int]) -> list[list[str]]:
    shards: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
