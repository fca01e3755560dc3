"""`hyperlaunch export`: from a checkpoint to a Hugging Face model or a PEFT adapter. It needs no ranks."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from hyperlaunch.checkpoint.provenance import code_changes
from hyperlaunch.checkpoint.read import Reader, open_weights
from hyperlaunch.checkpoint.revisions import pin_revisions
from hyperlaunch.config.schema.data import DataConfig, FieldsConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run
from hyperlaunch.errors import InputError
from hyperlaunch.export.adapter import write_adapter
from hyperlaunch.export.configs import write_configs
from hyperlaunch.export.folder import refuse_occupied, staged
from hyperlaunch.export.tokenizer import write_tokenizer
from hyperlaunch.export.weights import write_merged_weights
from hyperlaunch.models.build import build_model
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.hub.weights import saved_names
from hyperlaunch.models.multimodal import is_multimodal

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(
    source: str | Path,
    out_dir: str | Path,
    dtype: str | None = None,
    adapter: bool = False,
    base: Path | None = None,
) -> None:
    """`source` is a checkpoint, or a run for its newest. `base` is where its pretrained model has moved to.

    `dtype` is a key of DTYPES. None keeps an adapter in fp32, and gives a model the precision of training.
    """
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"{dtype} is not a type to export in. Use one of {', '.join(DTYPES)}.")
    write = _write_adapter if adapter else write_model
    print(write(Path(source), Path(out_dir), dtype, base))


def write_model(source: Path, out: Path, dtype: str | None = None, base: Path | None = None) -> str:
    """Write a folder that `transformers` loads, with adapters merged. Returns a report for the user."""
    refuse_occupied(out)
    saved = open_weights(source)
    run, model = _rebuild(saved, base, weights=False)
    dtype = dtype or saved.progress.precision
    with staged(out) as folder:
        token_ids = write_tokenizer(run.data, model, folder)
        write_configs(run.data, model, token_ids, DTYPES[dtype], folder)
        write_merged_weights(model, saved, DTYPES[dtype], folder)
    note = "" if model.hub_config else " It has no config.json: transformers has no class for this model."
    return f"Exported step {saved.step} to {out} in {dtype}.{note}"


def _write_adapter(source: Path, out: Path, dtype: str | None, base: Path | None) -> str:
    refuse_occupied(out)
    saved = open_weights(source)
    lora = load_run(saved.folder).lora
    if not lora.rank and lora.init_from is None:
        raise InputError(
            f"{source} trained no adapter, since it had lora.rank=0. Export the model without --adapter."
        )
    run, model = _rebuild(saved, base, weights=True)
    dtype = dtype or "fp32"
    with staged(out) as folder:
        write_tokenizer(run.data, model, folder)
        notes = write_adapter(run.model, model, saved, DTYPES[dtype], folder)
    return " ".join([f"Exported the adapter of step {saved.step} to {out} in {dtype}.", *notes])


def _rebuild(saved: Reader, base: Path | None, weights: bool) -> tuple[Run, BuiltModel]:
    """The run and the model that wrote a checkpoint. Prints what has changed since."""
    # The run folder's config may be that of a later launch that saved nothing.
    stored = load_run(saved.folder)
    if base is not None:
        if stored.model.pretrained is None and saved.base is None:
            raise InputError(f"--base has no effect: {saved.folder} needs no pretrained model. Remove it.")
        if not base.is_dir():
            raise InputError(f"--base {base} is no folder. Name the folder of the pretrained model.")
        if stored.model.pretrained is not None:
            stored = replace(stored, model=replace(stored.model, pretrained=str(base), revision=None))
    if saved.base is not None:
        saved.open_base([saved.base if base is None else replace(saved.base, name=str(base), revision=None)])
    run = pin_revisions(replace(stored, objective=ObjectiveConfig(), data=_for_tokenizer(stored.data)), None)
    model = build_model(run, weights)
    if is_multimodal(model.hub_config) and model.pretrained is None:
        model = build_model(run)  # Only the pretrained files have its other parts.
    _refuse_changed(model.module, saved)
    for line in (*_unknown_commits(stored, run), *code_changes(run, saved.folder, loaded_only=True)):
        print(line)
    return run, model


def _for_tokenizer(data: DataConfig) -> DataConfig:
    """Without the keys that only an objective of pairs takes."""
    return replace(data, fields=FieldsConfig(as_chat=data.fields.as_chat))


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
