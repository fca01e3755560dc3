"""Write an export's model card: its base, data, recipe and results. `private.py` decides what may show.

What the user has named stands only within code, so no name becomes markup.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.yaml_file import dump_yaml
from hyperlaunch.export.checks import head_fields
from hyperlaunch.export.configs import GENERATION_CONFIG
from hyperlaunch.export.private import hub_id, public_data_sets, public_name, public_recipe
from hyperlaunch.hub.downloads import commit_of
from hyperlaunch.hub.model_files import CONFIG, read_json
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.multimodal import is_multimodal
from hyperlaunch.models.pretrained.adapter_config import ADAPTER_CONFIG
from hyperlaunch.objectives.terms import FIELDS_OF_A_ROW
from hyperlaunch.run_folder.checkpoint.locate import run_folder_of
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.disk import EVAL_FILE, METRICS_FILE, read_rows

CARD = "README.md"
_NO_DATA = "Python's standard library"
_NO_RESULTS = (FIELDS_OF_A_ROW - {"epoch", "perplexity"}) | {"sample_s"}  # These describe the machine's work.


@dataclass(frozen=True)
class Card:
    run: Run
    built: BuiltModel
    saved: Reader
    dtype: str
    is_as_evaluated: bool  # whether the weights are those that the run's evaluations took

    def write(self, folder: Path) -> None:
        """Into a folder that has the other files."""
        adapter = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).exists() else None
        base = adapter["base_model_name_or_path"] if adapter else self.run.model.pretrained
        has_class = adapter is None and (folder / CONFIG).exists()
        can_load = has_class or (adapter and base and self.built.hub_config)
        parts = [
            f"---\n{dump_yaml(self._metadata(base, adapter is not None, has_class))}---",
            f"# {self._kind().capitalize()}" + (", as a LoRA adapter" if adapter else ""),
            self._origin(base),
            "## Data",
            self._data(),
            "## Results",
            *self._results(),
            *(self._loading(adapter, folder) if can_load else ()),
            "## Recipe",
            "These keys differ from their defaults. Files go by their names alone, and `(withheld)` stands "
            "for what could be private.",
            _fenced("yaml", dump_yaml(public_recipe(self.run))),
        ]
        (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8", errors="replace")

    def _kind(self) -> str:
        if self.run.objective.has_head:
            return "a reward model" if self.run.objective.kind == "reward" else "a text classifier"
        return "a language model" if self.built.hub_config else "a model"

    def _metadata(self, base: str | None, is_adapter: bool, has_class: bool) -> dict[str, Any]:
        """In the fields of the hub, which takes only its own ids for models and data sets."""
        task = "image-text-to-text" if self.built.tower else "text-generation"
        on_hub = base and hub_id(base)
        fields = {
            "library_name": "peft" if is_adapter else has_class and "transformers",
            "pipeline_tag": self.built.hub_config and ("text-classification" if self.built.labels else task),
            "base_model": on_hub,
            "base_model_relation": on_hub and ("adapter" if is_adapter else "finetune"),
            "datasets": public_data_sets(self.run),
            "tags": ["hyperlaunch", *["lora"] * is_adapter],
        }
        return {name: value for name, value in fields.items() if value}

    def _origin(self, base: str | None) -> str:
        run, starts = self.run, []
        if base:
            commit = commit_of(run.model.revision) if base == run.model.pretrained else None
            starts.append(_code(public_name(base)) + (f" at commit `{commit}`" if commit else ""))
        for what, place in (("run", run.checkpoint.init_from), ("adapter", run.lora.init_from)):
            starts += [f"the {what} {_code(public_name(place))}"] if place else []
        objective = run.objective.target or run.objective.kind
        text = (
            f"hyperlaunch trained it from {', by way of '.join(starts) or 'random weights'}, with the "
            f"objective {_code(objective)}. The weights are of step {self.saved.step:,}, in {self.dtype}."
        )
        if run.objective.kind == "classify":
            text += f" Its classes, by their numbers from 0, are {', '.join(map(_code, self.built.labels))}."
        return text + (" The licence and the limits of its base apply to it too." if base else "")

    def _data(self) -> str:
        data = self.run.data
        names = [data.target] if data.target else list(map(public_name, data.path))
        text = f"It trained on {', '.join(map(_code, names)) or _NO_DATA}."
        if data.eval_fraction:
            return f"{text} A share of {data.eval_fraction:g} was held out for evaluation."
        held_out = [*map(public_name, data.eval_path), *data.eval_split]
        return text + (f" It was evaluated on {', '.join(map(_code, held_out))}." if held_out else "")

    def _results(self) -> list[str]:
        lines = ["| figure | value | at step |", "|---|---|---|", *self._figures()]
        if not lines[2:]:
            return ["The run has no record of this step."]
        notes = ["A figure without `eval_` is of that step's batch alone."]
        if not self.is_as_evaluated:
            notes.append("The run evaluated other weights than these: their average, or a rounded base.")
        return ["\n".join(lines), " ".join(notes)]

    def _figures(self) -> Iterator[str]:
        """Of the last rows up to the checkpoint's step. The epoch, which both have, stands once."""
        for file in (EVAL_FILE, METRICS_FILE):
            last: dict[str, Any] = {}
            for row in read_rows(run_folder_of(self.saved.folder) / file):
                last = row if type(row.get("step")) is int and row["step"] <= self.saved.step else last
            for name, value in last.items():
                is_result = name.removeprefix("eval_") not in _NO_RESULTS and isinstance(value, int | float)
                if is_result and (file, name) != (EVAL_FILE, "epoch"):
                    yield f"| {_code(name).replace('|', '/')} | {value:.6g} | {last['step']:,} |"

    def _loading(self, adapter: dict[str, Any] | None, folder: Path) -> list[str]:
        auto = (
            "AutoModelForImageTextToText" if is_multimodal(self.built.hub_config) else "AutoModelForCausalLM"
        )
        auto = "AutoModelForSequenceClassification" if self.built.labels else auto
        imports = [f"from transformers import {auto}, AutoTokenizer"]
        lines = ['name = "."  # this folder, or its id on the hub']
        if (folder / "tokenizer.json").exists():
            lines.append("tokenizer = AutoTokenizer.from_pretrained(name)")
        if adapter is None:
            lines.append(f"model = {auto}.from_pretrained(name)")
        else:
            imports.insert(0, "from peft import PeftModel")
            lines += self._loading_base(auto, adapter)
            if (folder / GENERATION_CONFIG).exists():  # PEFT does not read it, and it has the end tokens.
                imports[-1] += ", GenerationConfig"
                lines.append("base.generation_config = GenerationConfig.from_pretrained(name)")
            lines.append("model = PeftModel.from_pretrained(base, name)")
        parts = ["## Loading", _fenced("python", "\n".join([*imports, "", *lines, ""]))]
        if adapter and (bits := self.run.model.quantize):
            parts.append(f"It trained beside weights in {bits}, so load the base in those bits.")
        return parts

    def _loading_base(self, auto: str, adapter: dict[str, Any]) -> list[str]:
        fields = head_fields(self.built)
        fields |= {"ignore_mismatched_sizes": True} if fields else {}
        fields |= {"revision": adapter["revision"]} if adapter.get("revision") else {}
        options = "".join(f", {name}={value!r}" for name, value in fields.items())
        lines = [
            f"base = {auto}.from_pretrained({public_name(adapter['base_model_name_or_path'])!r}{options})"
        ]
        if self.built.token_tensors:
            lines.append(f"base.resize_token_embeddings({self.built.vocab_size})")
        return lines


def _code(text: str) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return f"`{text}`" if "`" not in text else f"{_fence(text, 1)} {text} {_fence(text, 1)}"


def _fenced(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max(least, *(len(ticks) + 1 for ticks in re.findall("`*", text)))
