"""Translate the data sets, the layout of their records, and what is held out."""

import glob
import os
from typing import Any

from hyperlaunch.axolotl.draft import Draft, is_local
from hyperlaunch.axolotl.source import AxolotlSection
from hyperlaunch.config.schema.data import looks_like_hub_id
from hyperlaunch.config.yaml_file import Name

# For each key of a hub data set: axolotl's name, and the value that it has when left out.
_HUB_KEYS = {
    "data.subset": ("name", "default"),
    "data.split": ("split", "train"),
    "data.revision": ("revision", "main"),
}
# For each format of pairs, such as `chatml.intel`, the fields that hold the prompt.
_PAIR_PROMPTS = {
    "default": ("prompt", "question", "instruction", "input"),
    "intel": ("question",),
    "icr": ("input",),
    **dict.fromkeys(("prompt_pairs", "ultra", "argilla", "argilla_chat"), ("prompt",)),
}
# The names under which these are read without being told.
_USUAL_FIELDS = {
    "field_tools": ("tools",),
    "field_thinking": ("reasoning_content", "thinking", "reasoning"),
    "template_thinking_key": ("reasoning_content", "thinking"),
    "message_field_training": ("train", "training", "weight"),
}
_NO_TEMPLATE_BY_NAME = "The tokenizer's own is used. For another, name a Jinja file in data.chat_template."


def translate_data(source: AxolotlSection, draft: Draft, objective: str) -> bool:
    """Returns whether the run has data to evaluate on."""
    datasets, streams = source.entries("datasets"), _pretraining_datasets(source)
    if not datasets and not streams:
        raise source.origin("datasets").error("there are no datasets. Name what to train on.")
    files = [(dataset, path) for dataset in [*datasets, *streams] for path in _paths(dataset)]
    draft.set("data.path", [path for _, path in files])
    _translate_hub_keys(files, draft)
    tests = _translate_held_out(source, files, draft)
    _translate_records([*datasets, *tests], streams, draft, objective)
    for holder in (source, *datasets):
        _translate_template(holder, draft)

    if objective == "grpo":
        source.skip("sample_packing")  # Where the answers lie changes neither the batch nor the loss.
    elif not draft.copy("data.pack", default=bool(streams)):
        draft.remark("Without packing, each record is padded to train.seq_len. data.pack=true is faster.")
    if source.get("curriculum_sampling", bool):
        draft.set("data.shuffle", False)
    elif not source.get("shuffle_merged_datasets", bool, True):
        source.drop("shuffle_merged_datasets", "The data is shuffled. data.shuffle=false keeps its order.")
    if not source.get("pretrain_multipack_attn", bool, True):
        source.drop("pretrain_multipack_attn", "Packed documents never attend to each other.")
    if streams:
        draft.remark("A pre-training data set is not streamed: it is fetched and tokenized whole, first.")
    return any(key.startswith("data.eval_") for key in draft.values)


def _pretraining_datasets(source: AxolotlSection) -> list[AxolotlSection]:
    if isinstance(path := source.values.get("pretraining_dataset"), str):
        name = Name("path")
        name.line = source.lines["pretraining_dataset"]
        source.values["pretraining_dataset"] = {name: path}
    return source.entries("pretraining_dataset")


def _paths(dataset: AxolotlSection) -> list[str]:
    path = dataset.get("path", str, "")
    dataset.skip("ds_type")
    if _is_on_hub(path):
        dataset.drop("data_files", "The whole split is read. Download these files, and name them instead.")
    elif "data_files" in dataset.values:  # The path is then their folder, or a reader such as `json`.
        return [_within(path, name) for name in dataset.get("data_files", tuple[str, ...])]
    elif not path:
        raise dataset.origin("path").error(f"{dataset.prefix}path is missing. Name a file or a hub id.")
    elif path.replace("-", "_").isidentifier() and not is_local(path):
        dataset.drop("path", "It is taken for a folder. For a hub id, add its owner in data.path.")
    return [path]


def _within(folder: str, name: str) -> str:
    joined = os.path.join(folder, name)
    return joined if os.path.isdir(folder) and (glob.glob(joined) or not glob.glob(name)) else name


def _has_splits(path: str) -> bool:
    return _is_on_hub(path) or os.path.isfile(os.path.join(path, "dataset_dict.json"))


def _is_on_hub(path: str) -> bool:
    return looks_like_hub_id(path) and not is_local(path)


def _translate_hub_keys(files: list[tuple[AxolotlSection, str]], draft: Draft) -> None:
    """Our keys list a value for each data set that can have one, and none for the other paths."""
    for key, (name, usual) in _HUB_KEYS.items():
        values = []
        for dataset, path in files:
            value = dataset.get(name, str, usual)
            if _is_on_hub(path) or (name == "split" and _has_splits(path)):
                values.append(value)
            elif value != usual:
                dataset.drop(name, "These files are read whole.")
        if set(values) - {usual}:
            draft.set(key, values)


def _translate_held_out(
    source: AxolotlSection, files: list[tuple[AxolotlSection, str]], draft: Draft
) -> list[AxolotlSection]:
    """Returns the test data sets that are carried over."""
    if "test_datasets" not in source.values:
        share = source.get("val_set_size", float, 0)
        if share >= 1:
            source.drop("val_set_size", "It counts records. Give their share as data.eval_fraction.")
        elif share:
            draft.copy("data.eval_fraction")
        return []

    source.skip("val_set_size")
    tests = [(dataset, path) for dataset in source.entries("test_datasets") for path in _paths(dataset)]
    if all(_has_splits(path) for _, path in tests) and [_identity(*test) for test in tests] == [
        _identity(*file) for file in files
    ]:
        draft.set("data.eval_split", [dataset.get("split", str, "train") for dataset, _ in tests])
    elif not any(_is_on_hub(path) for _, path in tests):
        draft.set("data.eval_path", [_local_split(*test) for test in tests])
    else:
        source.drop("test_datasets", "Use files in data.eval_path, or data.eval_split of the same data sets.")
        for dataset, _ in tests:
            dataset.read.update(dataset.values)
        return []
    return [dataset for dataset, _ in tests]


def _local_split(dataset: AxolotlSection, path: str) -> str:
    if _has_splits(path):
        return os.path.join(path, dataset.get("split", str, "train"))
    if dataset.values.get("split") == "train":  # The only split that a file has.
        dataset.skip("split")
    return path


def _identity(dataset: AxolotlSection, path: str) -> tuple[str, ...]:
    return path, dataset.get("name", str, "default"), dataset.get("revision", str, "main")


def _translate_records(
    datasets: list[AxolotlSection], streams: list[AxolotlSection], draft: Draft, objective: str
) -> None:
    """All data sets share `data.fields`. Their kinds of record can mix, but each kind has one spelling."""
    fields: dict[str, Any] = {}
    for dataset in [*datasets, *streams]:
        if objective == "grpo":
            dataset.drop("type", "No function rewrites the records. Save them with the field prompt.")
            continue
        if objective in ("dpo", "reward"):
            own = _pair_fields(dataset, draft)
        else:
            own = _stream_fields(dataset) if dataset in streams else _fields(dataset, draft)
        if any(fields.get(name, value) != value for name, value in own.items()):
            dataset.drop("type", "Its fields differ from an earlier data set's. Rename them to match.")
        else:
            fields |= own
    for name, value in fields.items():
        draft.set(f"data.fields.{name}", value)


def _stream_fields(dataset: AxolotlSection) -> dict[str, Any]:
    if dataset.get("type", str, "pretrain") not in ("pretrain", "completion"):
        dataset.drop("type", "It is read as plain text.")
    return {"text": (dataset.get("text_column", str, "text"),)}


def _fields(dataset: AxolotlSection, draft: Draft) -> dict[str, Any]:
    if isinstance(dataset.values.get("type"), dict):
        return _instruction_fields(dataset.section("type"), draft)
    kind = dataset.get("type", str)
    if kind is None:  # The records are tokens already.
        return {}
    if kind == "alpaca":
        return _instruction_fields(AxolotlSection(dataset.file, {}), draft)
    if kind == "completion":
        has_fields = not dataset.get("path", str, "").lower().endswith(".txt")
        return {"text": (dataset.get("field", str, "text"),)} if has_fields else {}
    if kind == "sharegpt":
        return _chat_fields(dataset, "conversations", "from", "value")
    if kind == "chat_template":
        return _chat_fields(dataset, "messages", "role", "content")
    dataset.drop("type", "There is no such format here. Name the fields of its records in data.fields.")
    return {}


def _instruction_fields(custom: AxolotlSection, draft: Draft) -> dict[str, Any]:
    draft.remark(
        "An instruction and its answer are written as a chat, not in axolotl's prompt format. "
        "`hyperlaunch data show` prints the result."
    )
    prompt = custom.get("field_instruction", str, "instruction"), custom.get("field_input", str, "input")
    return {
        "prompt": prompt,
        "completion": (custom.get("field_output", str, "output"),),
        "system": custom.get("field_system", str, "system"),
        "as_chat": True,
    }


def _chat_fields(dataset: AxolotlSection, messages: str, role: str, content: str) -> dict[str, Any]:
    if dataset.get("roles_to_train", tuple[str, ...], ("assistant",)) not in (("assistant",), ("gpt",)):
        dataset.drop("roles_to_train", "The loss counts the assistant's turns.")
    for name in ("train_on_eos", "train_on_eot"):
        if dataset.get(name, str, "turn") != "turn":
            dataset.drop(name, "The loss counts the end of each of the assistant's turns.")
    dataset.skip(*(name for name, usual in _USUAL_FIELDS.items() if dataset.values.get(name) in usual))
    return {
        "messages": (dataset.get("field_messages", str, messages),),
        "system": dataset.get("field_system", str, "system"),
        **_message_fields(dataset, role, content),
    }


def _message_fields(dataset: AxolotlSection, role: str, content: str) -> dict[str, Any]:
    mappings = dataset.section("message_property_mappings")
    return {
        "role": mappings.get("role", str) or dataset.get("message_field_role", str, role),
        "content": mappings.get("content", str) or dataset.get("message_field_content", str, content),
    }


def _pair_fields(dataset: AxolotlSection, draft: Draft) -> dict[str, Any]:
    if isinstance(dataset.values.get("type"), dict):
        return _custom_pair_fields(dataset.section("type"))
    style, _, layout = dataset.get("type", str, "passthrough").partition(".")
    if style == "passthrough":
        return {}
    if (style, layout) == ("bradley_terry", "chat_template"):
        return {"prompt": ("input",), "as_chat": True}
    if style not in ("chat_template", "chatml", "llama3") or (layout or "default") not in _PAIR_PROMPTS:
        dataset.drop("type", "There is no such format here. Name the fields of its records in data.fields.")
        return {}
    prompt = _PAIR_PROMPTS[layout or "default"]
    if style != "chat_template":
        draft.remark(f"Pairs are written with the tokenizer's chat template, and not as {style}.")
    elif layout in ("", "default"):
        prompt = (dataset.get("field_messages", str, "messages"),)
    return {
        "prompt": prompt,
        "as_chat": True,
        **_answer_fields(dataset),
        **_message_fields(dataset, "role", "content"),
    }


def _custom_pair_fields(custom: AxolotlSection) -> dict[str, Any]:
    for part in ("prompt", "chosen", "rejected"):
        if custom.get(f"{part}_format", str, f"{{{part}}}") != f"{{{part}}}":
            custom.drop(
                f"{part}_format", "The text stands bare. data.fields.as_chat=true uses the chat template."
            )
    return {"prompt": (custom.get("field_prompt", str, "prompt"),), **_answer_fields(custom)}


def _answer_fields(holder: AxolotlSection) -> dict[str, Any]:
    return {part: holder.get(f"field_{part}", str, part) for part in ("chosen", "rejected")}


def _translate_template(holder: AxolotlSection, draft: Draft) -> None:
    """The recipe and each of its data sets may name a chat template."""
    name, jinja = holder.get("chat_template", str, "jinja"), holder.get("chat_template_jinja", str)
    if name not in ("jinja", "tokenizer_default"):
        holder.drop("chat_template", _NO_TEMPLATE_BY_NAME)
    if jinja and "{" in jinja:
        holder.drop("chat_template_jinja", "Save it as a file, and name that in data.chat_template.")
    elif jinja and draft.values.setdefault("data.chat_template", jinja) != jinja:
        holder.drop("chat_template_jinja", "All data sets share one template.")
