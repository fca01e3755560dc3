"""`hyperlaunch export`: from a checkpoint to a Hugging Face model or a PEFT adapter. It needs no ranks."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperlaunch.config import migrations
from hyperlaunch.config.from_environment import require_variables
from hyperlaunch.config.job import Job, ModelSpec
from hyperlaunch.config.schema.data import DataConfig, FieldsConfig
from hyperlaunch.config.schema.model import LINEAR_LAYERS, ModelConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.scored.backbone import Backbone
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.export.adapter import AdapterWriter, refuse_changed_config
from hyperlaunch.export.auto_tokenizer import settle_tokenizer
from hyperlaunch.export.card import Card
from hyperlaunch.export.checks import (
    check_adapter,
    check_failed,
    check_model,
    head_fields,
    quietly,
    sample_tokens,
)
from hyperlaunch.export.configs import GENERATION_CONFIG, write_configs, write_generation_config
from hyperlaunch.export.folder import refuse_occupied, staged
from hyperlaunch.export.private import clean_configs
from hyperlaunch.export.processor import check_processor, write_processor
from hyperlaunch.export.tokenizer import trained_tokenizer, write_padding, write_tokenizer
from hyperlaunch.export.trained import TrainedWeights
from hyperlaunch.export.weights import write_merged_weights
from hyperlaunch.hub.model_files import resolve_pretrained
from hyperlaunch.machine.folders import refuse_url
from hyperlaunch.machine.urls import Place, place_of
from hyperlaunch.models.build import build_model
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.multimodal import is_multimodal
from hyperlaunch.models.pretrained.weights import saved_names
from hyperlaunch.models.transformers_model import is_transformers_class
from hyperlaunch.run_folder.changes import flat_keys
from hyperlaunch.run_folder.checkpoint.read import Reader, open_weights
from hyperlaunch.run_folder.pretrained import refuse_other_config
from hyperlaunch.run_folder.provenance import code_changes
from hyperlaunch.train.resolve import pin_revisions
from hyperlaunch.train.trained_tokens import as_it_starts

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(source: str | Place, out_dir: str | Path, *args: Any, **options: Any) -> None:
    print("\n".join(write_export(place_of(str(source)), Path(out_dir), *args, **options)))


def write_export(
    source: Place,
    out: Path,
    dtype: str | None = None,
    adapter: bool = False,
    base: Path | None = None,
    original_base: bool = False,
    check: bool = True,
    average: bool = True,
) -> list[str]:
    """Returns a report for the user.

    `source` is a checkpoint, or a run for its newest. `base` is where its pretrained model has moved to.
    `dtype` is a key of DTYPES. None keeps an adapter in fp32, and gives a model the precision of training.
    Without `average`, a run that has a moving average gives its last weights.
    """
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"{dtype} is not a type to export in. Use one of {', '.join(DTYPES)}.")
    refuse_url("OUT_DIR ", out)
    refuse_occupied(out)
    saved = open_weights(source)
    stored = load_run(saved.folder)
    lora, notes = stored.lora, []
    if stored.train.ema_decay is None and not average:
        raise InputError("--no-average has no effect: the run had no train.ema_decay. Remove it.")
    if stored.train.ema_decay is not None and average:
        saved.use_average()
        notes.append(
            "The weights are the run's moving average, which it evaluated. --no-average takes the last."
        )
    if adapter and not lora.rank and lora.init_from is None:
        raise InputError(
            f"{source} trained no adapter, since it had lora.rank=0. Export the model without --adapter."
        )
    job, model = _rebuild(saved, base, weights=adapter)
    if original_base:
        _refuse_without_original(job.model.config, model, saved, adapter)
    dtype = dtype or ("fp32" if adapter else saved.progress.precision)
    weights = TrainedWeights(model, saved, as_quantized=not (adapter or original_base))
    with staged(out) as folder:
        writer = _Writer(job.model, weights, DTYPES[dtype], folder, check)
        lines = writer.adapter() if adapter else writer.model()
        clean_configs(folder)
        Card(stored, writer.built, saved, dtype, is_as_evaluated=average and not original_base).write(folder)
    return [
        f"Exported {'the adapter of ' if adapter else ''}step {saved.step} to {out} in {dtype}.",
        *notes,
        *lines,
    ]


class _Writer:
    """`model` and `adapter` each fill the folder, and return what the user should know of it."""

    def __init__(
        self, spec: ModelSpec, weights: TrainedWeights, dtype: torch.dtype, folder: Path, check: bool
    ) -> None:
        self._spec, self._weights, self._built = spec, weights, weights.built
        self._dtype, self._folder, self._check = dtype, folder, check
        self._token_ids = write_tokenizer(spec.data, self._built, folder)
        self._tokenizer: Tokenizer | None = None
        if (folder / "tokenizer.json").exists():
            self._tokenizer = trained_tokenizer(spec.data, self._built.pretrained_dir)
        self._stops = self._tokenizer.stop_tokens() if self._tokenizer else []
        if self._built.labels and self._tokenizer:
            self._set_padding(self._tokenizer)
        self._sample = sample_tokens(self._built, self._tokenizer, spec.seq_len)
        self._has_library = find_spec("transformers") is not None

    @property
    def built(self) -> BuiltModel:
        """With the config that the export has."""
        return self._built

    def _set_padding(self, tokenizer: Tokenizer) -> None:
        """A model with a head finds the end of a text by the pad token, and generates nothing."""
        backbone, config = Backbone.in_folder(self._built.pretrained_dir), self._built.hub_config
        padding = {"pad_token_id": write_padding(tokenizer, backbone, self._folder)}
        self._token_ids, self._stops = self._token_ids | padding, []
        if config and is_multimodal(config):
            config = config | {"text_config": config["text_config"] | padding}
        self._built = replace(self._built, hub_config=config and config | padding)

    def model(self) -> list[str]:
        built, folder, quantize = self._built, self._folder, self._spec.config.quantize
        write_configs(built, self._token_ids, self._stops, self._dtype, folder)
        difference, more = self._settle_tokenizer(), {}
        if difference and (llama := _qwen2_as_llama(built)):
            built, more = llama, _zero_biases(llama, self._dtype)
            write_configs(built, self._token_ids, self._stops, self._dtype, folder)
            difference = self._settle_tokenizer()
        lines = self._judge_tokenizer(difference)
        if built.pretrained_dir and is_multimodal(built.hub_config):
            write_processor(self._spec.data, built.pretrained_dir, folder)
        if built.pretrained_dir and built.tower and self._check:
            lines.append(check_processor(self._spec.data, built.pretrained_dir, folder))
        weights = self._weights
        if built.labels and not is_multimodal(built.hub_config):  # The pretrained files are another class's.
            weights = replace(weights, built=replace(weights.built, pretrained=None))
        write_merged_weights(weights, self._dtype, folder, more)
        if quantize and self._weights.as_quantized:
            lines.append(f"The frozen weights have the values that model.quantize={quantize} gave them.")
        elif quantize:
            lines.append("The frozen weights are the unrounded ones, so the loss is not the one in training.")
        if built.hub_config is None:
            return [*lines, "It has no config.json: transformers has no class for this model."]
        if self._check and self._has_library:
            lines += check_model(replace(self._weights, built=built), folder, self._sample, self._dtype)
        return lines

    def adapter(self) -> list[str]:
        built, folder, quantize = self._built, self._folder, self._spec.config.quantize
        refuse_changed_config(self._spec.config, self._weights.built)
        writer = AdapterWriter(self._spec.config, self._weights)
        writer.write(self._dtype, folder)
        if built.pretrained_dir and built.tower:
            write_processor(self._spec.data, built.pretrained_dir, folder)
        lines = writer.notes()
        if quantize:
            lines.append(f"It trained beside weights in {quantize}, so load the base in those bits.")
        if built.labels:
            lines.append(
                "Load its base with AutoModelForSequenceClassification.from_pretrained(BASE, "
                f"num_labels={len(built.labels)}, pad_token_id={head_fields(built)['pad_token_id']}), or as "
                "its README.md does."
            )
        elif built.hub_config and write_generation_config(built, self._token_ids, self._stops, folder):
            lines.append(
                f"Its answers end at other tokens than the base's. PEFT does not read its {GENERATION_CONFIG}"
                ", so pass generation_config=GenerationConfig.from_pretrained(FOLDER) to generate."
            )
        lines += self._judge_tokenizer(self._settle_tokenizer())
        if self._check and self._has_library and built.hub_config:
            name, revision = writer.base
            base = resolve_pretrained(name, revision=revision) if name and writer.has_base else None
            coarsest = torch.bfloat16 if writer.base_was_rounded else self._dtype
            lines += check_adapter(replace(self._weights, built=built), base, folder, self._sample, coarsest)
        return lines

    def _settle_tokenizer(self) -> str | None:
        if self._tokenizer is None or not self._has_library:
            return None
        with quietly():
            return settle_tokenizer(self._tokenizer, self._folder, bool(self._built.labels))

    def _judge_tokenizer(self, difference: str | None) -> list[str]:
        if not self._has_library:
            return ["Not checked: how it loads, since transformers is not installed."]
        if difference is None:
            return (
                ["Checked: AutoTokenizer gives the ids that the run trained on."] if self._tokenizer else []
            )
        fix = "Load the tokenizer with PreTrainedTokenizerFast, which reads tokenizer.json as the run did."
        is_inherited = self._spec.data.tokenizer is None and self._built.pretrained_dir is not None
        if self._check and not is_inherited:
            raise check_failed(f"for this model_type, AutoTokenizer {difference}", f"{fix} ")
        return [f"For this model_type, AutoTokenizer {difference}. {fix}"]


def _qwen2_as_llama(built: BuiltModel) -> BuiltModel | None:
    """A model of the type qwen2 always gets Qwen's tokenizer. A Llama with biases computes the same."""
    shape, config = built.shape, built.hub_config or {}
    if (
        built.pretrained_dir
        or not shape
        or config.get("model_type") != "qwen2"
        or shape.dim % shape.num_heads
    ):
        return None
    name = config["architectures"][0].replace("Qwen2", "Llama")
    fields = {"model_type": "llama", "architectures": [name], "attention_bias": True}
    return replace(built, hub_config=config | fields)


def _zero_biases(llama: BuiltModel, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Those that a Llama with `attention_bias` has, and Qwen 2 does not."""
    layers = {path: x for path, x in llama.module.named_modules() if path.endswith(".o_proj")}
    return {f"{path}.bias": torch.zeros(layer.out_features, dtype=dtype) for path, layer in layers.items()}


def _refuse_without_original(config: ModelConfig, model: BuiltModel, saved: Reader, adapter: bool) -> None:
    if adapter or not config.quantize:
        reason = "--adapter merges nothing" if adapter else "the run had no model.quantize"
        raise InputError(f"--original-base has no effect: {reason}. Remove it.")
    for name, parameter in model.module.named_parameters():
        if hasattr(parameter, "quantize") and (saved.base is None or name not in saved.base.tensors):
            raise InputError(
                f"--original-base needs the unrounded {name}, and {saved.folder} holds only the rounded one, "
                "which came from no pretrained model. Remove the flag."
            )


def _rebuild(saved: Reader, base: Path | None, weights: bool) -> tuple[Job, BuiltModel]:
    """The run and the model that wrote a checkpoint. Prints what has changed since."""
    # The run folder's config may be that of a later launch that saved nothing.
    stored = load_run(saved.folder)
    require_variables(stored, "model.")
    if base is not None:
        if stored.model.pretrained is None and saved.base is None:
            raise InputError(f"--base has no effect: {saved.folder} needs no pretrained model. Remove it.")
        if not base.is_dir():
            raise InputError(f"--base {base} is no folder. Name the folder of the pretrained model.")
        if stored.model.pretrained is not None:
            stored = replace(stored, model=replace(stored.model, pretrained=str(base), revision=None))
    lora = stored.lora
    if lora.rank and not (lora.targets or lora.init_from) and migrations.adapts_no_experts(saved.shapes):
        stored = replace(stored, lora=replace(lora, targets=(LINEAR_LAYERS,)))
    if saved.base is not None:
        saved.open_base([saved.base if base is None else replace(saved.base, name=str(base), revision=None)])
    objective = stored.objective if stored.objective.has_head else ObjectiveConfig()
    job = pin_revisions(Job(replace(stored, objective=objective, data=_for_tokenizer(stored.data))), None)
    model = build_model(job.model, weights)
    if is_transformers_class(type(model.module)) and model.pretrained_dir and model.pretrained is None:
        model = build_model(
            job.model
        )  # Only the pretrained files have the tensors that the run did not load.
    model = as_it_starts(model, saved)
    _refuse_changed(model.module, saved)
    refuse_other_config(saved, model.pretrained_dir)
    pinned = flat_keys(job.recipe)
    for key, sentence in migrations.unknown_commits(flat_keys(stored), pinned):
        print(f"{sentence} The export takes {pinned[key]}.")
    for line in code_changes(job, saved.folder, loaded_only=True):
        print(line)
    return job, model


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
