"""Write a LoRA run as a PEFT adapter: the factors, and all else that differs from the base."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.errors import InputError
from hyperlaunch.export.folder import write_json
from hyperlaunch.export.trained import TrainedWeights
from hyperlaunch.export.weights import write_tensors
from hyperlaunch.hub.downloads import commit_of
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.head import head_modules, head_tensors
from hyperlaunch.models.lora import adapters, added_names
from hyperlaunch.models.multimodal import carried_factors
from hyperlaunch.models.pretrained.adapter_config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREFIX,
    write_settings,
)
from hyperlaunch.models.pretrained.adapter_weights import (
    BASE_CHECKSUM,
    TRAINED_ROWS,
    as_in_peft,
    factor_names,
)
from hyperlaunch.models.pretrained.checkpoint_class import ModulePaths
from hyperlaunch.models.pretrained.config import read_config
from hyperlaunch.models.pretrained.weights import saved_names
from hyperlaunch.models.stored_tensors import exported_type
from hyperlaunch.models.token_rows import rows_of_tables
from hyperlaunch.nn.experts.stacked import BIAS, stacked_experts
from hyperlaunch.run_folder.checkpoint.base import joint_checksum

# PEFT refuses to adapt `out_proj` in these families, whose kernels read its weight by themselves.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# Fields of a config that a loader sets by itself, or that do not change what a trained model computes.
_NO_MATTER = re.compile(
    r"drop|loss|jitter|initializer|use_cache|dtype|label|^output_|^vocab_size|^architectures$|^problem_type$"
)


def refuse_changed_config(config: ModelConfig, model: BuiltModel) -> None:
    """An adapter is loaded onto a model that has the base's config."""
    if not config.args or model.pretrained_dir is None or model.hub_config is None:
        return
    if field := next(_changed_fields(read_config(model.pretrained_dir), model.hub_config), None):
        raise InputError(
            f"model.args changed {field} in the model's config, and an adapter cannot carry that. Export "
            "without --adapter."
        )


def _changed_fields(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    for name, value in after.items():
        if name.endswith("_config") and isinstance(value, dict):
            yield from _changed_fields(before.get(name) or value, value)
        elif before.get(name, ...) != value and not _NO_MATTER.search(name):
            yield name


class AdapterWriter:
    """Each changed tensor goes into the adapter in one of three forms: as factors, as some rows, or whole."""

    def __init__(self, config: ModelConfig, weights: TrainedWeights) -> None:
        self._weights, self._built, self._saved = weights, weights.built, weights.saved
        self._model, self._paths = weights.built.module, ModulePaths(weights.built)
        self._state = self._model.state_dict(keep_vars=True)
        self._adapters = adapters(self._model)
        self._has_other_class = type(self._paths.whole_model) is not type(self._model)
        self.base_was_rounded = False
        """Whether the run held frozen weights in fewer bits than the base has."""
        self.has_base = not any(map(self._differs_from_base, self._adapters))
        """Whether the adapted weights are those of a pretrained model."""
        base = self._saved.base
        self.base = (base.name, base.revision) if base else (config.pretrained, commit_of(config.revision))

        is_mamba = (self._built.hub_config or {}).get("model_type") in _MAMBAS
        merged = {name for name in self._adapters if is_mamba and name.endswith(".out_proj.weight")}
        self._adapters = {name: each for name, each in self._adapters.items() if name not in merged}
        if not self._adapters:
            raise InputError("PEFT cannot adapt out_proj in this family. Export without --adapter.")
        changed = self._changed_whole()
        self._rows = self._changed_rows(changed)
        self._whole = changed | merged | (self._token_tensors() - self._rows.keys())

    def write(self, dtype: torch.dtype, folder: Path) -> None:
        checksum = joint_checksum(self._saved.base, self._adapters)
        tensors = {PREFIX + name: tensor for name, tensor in self._tensors(dtype)}
        write_tensors(tensors, folder / ADAPTER_WEIGHTS, {BASE_CHECKSUM: checksum} if checksum else None)
        write_json(folder / ADAPTER_CONFIG, self._fields())

    def notes(self) -> list[str]:
        """What a user must know to load it."""
        notes = []
        if self._has_other_class:
            notes.append(
                f"Load it onto {type(self._paths.whole_model).__name__}, the checkpoint's own class."
            )
        if not self.has_base:
            notes.append(
                "The adapter names no base, because the run's frozen weights are not those of a pretrained "
                "model. Load it onto the weights that the run started from, or export without --adapter."
            )
        if any(map(self._grown_rows, self._built.token_tensors)):
            resize = f"resize_token_embeddings({self._built.vocab_size})"
            notes.append(f"The vocabulary has grown. Call {resize} on the base first.")
        if self._rows or self._whole.difference(head_tensors(self._model)):
            notes.append("It holds more than LoRA factors, so for a server that takes only those, merge it.")
        return notes

    def _changed_whole(self) -> set[str]:
        """The tensors that trained, or that the run took from elsewhere than the base."""
        added = added_names(self._model)
        parameters = {name: each for name, each in self._model.named_parameters() if name not in added}
        changed = {name for name, parameter in parameters.items() if parameter.requires_grad}
        biases = [name for name, _ in self._model.named_buffers() if name.endswith(BIAS)]  # moe.bias_rate
        if self.has_base:
            changed |= set(filter(self._differs_from_base, parameters.keys() - changed | set(biases)))
        return changed

    def _token_tensors(self) -> set[str]:
        """Those that have new rows or trained rows."""
        of_added = self._built.token_tensors
        grown = filter(self._grown_rows, of_added) if self.has_base else of_added
        return {*grown, *rows_of_tables(self._model)}

    def _changed_rows(self, changed_whole: Collection[str]) -> dict[str, list[int]]:
        """By table. PEFT can replace rows of a weight, but not in a bias or beside an adapter."""
        if not self.has_base or self._built.hub_config is None:
            return {}
        tensors, trained = self._token_tensors(), rows_of_tables(self._model)
        others = {name for name in (*tensors, *changed_whole) if not name.endswith(".weight")}
        whole_modules = _owners(self._model, {*others, *changed_whole, *self._adapters})
        return {
            name: sorted({*self._grown_rows(name), *(self._built.trained_tokens if name in trained else ())})
            for name in sorted(tensors)
            if not _owners(self._model, [name]) & whole_modules
        }

    def _grown_rows(self, name: str) -> range:
        shape = self._built.pretrained and self._built.pretrained.shape(name)
        return range(shape[0], len(self._state[name])) if shape else range(0)

    def _differs_from_base(self, name: str) -> bool:
        """Apart from grown rows. A checkpoint that holds a frozen weight may have rounded it to bf16."""
        if self._saved.base is not None and name in self._saved.base.tensors:
            return False
        pretrained = self._built.pretrained
        if pretrained is None or (shape := pretrained.shape(name)) is None:
            return True
        stored, original = torch.empty(shape), torch.empty(shape)
        self._saved.fill(name, (0,) * len(shape), stored)
        pretrained.fill(name, (0,) * len(shape), original)
        if stored.equal(original):
            return False
        is_rounded = stored.equal(original.bfloat16().float()) or stored.equal(original.half().float())
        self.base_was_rounded |= is_rounded
        return not is_rounded

    def _whole_modules(self) -> list[str]:
        """PEFT's `modules_to_save`. A linear layer with an adapter keeps its own tensors under that."""
        layers = _owners(self._model, [name for name, each in self._adapters.items() if each.is_of_layer])
        head = head_modules(self._model)  # PEFT wraps it as a whole, and cannot wrap its layers too.
        in_head = tuple(f"{path}." for path in head)
        owners = _owners(self._model, self._whole) - layers
        modules = sorted({*head, *(path for path in owners if not path.startswith(in_head))})
        for path in modules:
            if any(name.startswith(f"{path}.") or not path for name in self._adapters):
                raise InputError(
                    f"{path or 'The model'} has an adapter in it and changed parameters of its own, and PEFT "
                    "cannot hold both. Export without --adapter."
                )
        return modules

    def _tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        weights, theirs, added = self._weights, self._paths.theirs, added_names(self._model)
        names = factor_names(self._model, theirs)
        for factor in (name for adapter in self._adapters.values() for name in (adapter.a, adapter.b)):
            yield names[factor], as_in_peft(factor, weights.unmerged(factor, dtype))
        for name, in_peft in carried_factors(self._model).items():
            yield in_peft, weights.unmerged(name, dtype)
        for table, tokens in self._rows.items():
            yield theirs(table.removesuffix(".weight")) + TRAINED_ROWS, weights.merged(table, dtype)[tokens]
        prefixes = tuple(f"{path}." for path in self._whole_modules())
        for tied in saved_names(self._model):
            for name in tied if tied[0] not in added else ():
                (path, _, attribute), own_type = name.rpartition("."), exported_type(self._state[name], dtype)
                if name.startswith(prefixes):
                    yield f"{theirs(path)}.{attribute}", weights.merged(tied[0], own_type)
                elif tied[0] in self._whole:
                    yield f"{theirs(path)}.base_layer.{attribute}", weights.unmerged(tied[0], own_type)

    def _fields(self) -> dict[str, Any]:
        theirs, (base_name, revision) = self._paths.theirs, self.base if self.has_base else (None, None)
        adapted = [(name.rpartition("."), adapter) for name, adapter in self._adapters.items()]
        layers = {theirs(path) for (path, _, _), adapter in adapted if adapter.is_of_layer}
        layers |= {name.rpartition(".lora_")[0] for name in carried_factors(self._model).values()}
        fields = write_settings(self._built.lora) | {
            "base_model_name_or_path": base_name,
            "revision": revision,
            # With whole paths PEFT refuses the text model's class, on which it would load no tensor.
            "target_modules": sorted(layers)
            if self._has_other_class
            else _target_names(self._paths.whole_model, layers),
            "modules_to_save": list(map(theirs, self._whole_modules())) or None,
        }
        if parameters := [
            f"{theirs(path)}.{x}" for (path, _, x), adapter in adapted if not adapter.is_of_layer
        ]:
            # PEFT refuses dropout beside these, even for inference.
            fields |= {"target_parameters": parameters, "lora_dropout": 0.0}
        if self._rows:
            rows = {theirs(name.removesuffix(".weight")): tokens for name, tokens in self._rows.items()}
            fields["trainable_token_indices"] = rows
        if any(adapter.is_of_layer and adapter.is_transposed for _, adapter in adapted):
            fields["fan_in_fan_out"] = True
        if self._built.labels:
            fields["task_type"] = "SEQ_CLS"
        if self._built.hub_config is None:
            fields["task_type"] = None  # PEFT's causal model needs a class of `transformers`.
        if any(len(names) > 1 and names[0] in self._whole for names in saved_names(self._model)):
            fields["ensure_weight_tying"] = True
        return fields


def _owners(model: nn.Module, tensor_names: Collection[str]) -> set[str]:
    """The modules that hold these tensors. A tied one has several."""
    groups = [names for names in saved_names(model) if names[0] in tensor_names]
    return {name.rpartition(".")[0] for names in groups for name in names}


def _target_names(model: nn.Module, adapted: set[str]) -> list[str]:
    """The last parts of the paths, as is usual, unless those would match more, such as a vision tower."""
    short = {path.rpartition(".")[2] for path in adapted}
    matched = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in short}
    # In a mixture, a short name such as down_proj would be taken for the experts' too.
    return sorted(short if matched == adapted and not stacked_experts(model) else adapted)
