"""Check that a new run reads text as the run or the adapter did whose weights it starts from."""

import json
from collections.abc import Sequence
from pathlib import Path

from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.sources.find import find_sources
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import TokenizerFiles, find_tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place
from hyperlaunch.models.pretrained.adapter_config import read_adapter


def check_tokens_of_checkpoint(job: Job, checkpoint: Place) -> None:
    """Added tokens take their ids in order, so the earlier ones must come first."""
    earlier, source = (
        load_run(checkpoint),
        f"The run in checkpoint.init_from={job.recipe.checkpoint.init_from}",
    )
    if earlier.data.chat_template:
        _refuse_to_drop_template(job, source, f"data.chat_template={earlier.data.chat_template}")
    if (earlier.data.tokenizer, earlier.model.pretrained) != (
        job.recipe.data.tokenizer,
        job.recipe.model.pretrained,
    ):
        return  # Another tokenizer may hold them already, and that change is reported.
    theirs = earlier.data.add_tokens
    if job.recipe.data.add_tokens[: len(theirs)] != theirs and not job.recipe.checkpoint.allow_changes:
        raise _refusal(source, theirs)


def check_tokens_of_adapter(job: Job, pretrained_dir: Path | None) -> list[str]:
    """Compare the run's tokenizer with the one beside `lora.init_from`. Returns notes for the user."""
    assert job.recipe.lora.init_from is not None
    theirs = TokenizerFiles(read_adapter(job.recipe.lora.init_from).folder / "tokenizer.json")
    ours = find_tokenizer(job.recipe.data, pretrained_dir)
    if ours.main is None or theirs.main is None or not theirs.main.is_file():
        return []
    notes, adapter = [], f"The adapter in lora.init_from={job.recipe.lora.init_from}"
    their_ids, our_ids = load_tokenizer(theirs).specials, load_tokenizer(ours).specials
    if any(our_ids.get(token) != index for token, index in their_ids.items()):
        built_in = load_tokenizer(TokenizerFiles(ours.main)).specials
        added = [token for token in sorted(their_ids, key=their_ids.__getitem__) if token not in built_in]
        if not job.recipe.checkpoint.allow_changes:
            raise _refusal(adapter, added)
        notes.append(f"{adapter} was trained with other added tokens than this run has.")
    template, origin = theirs.chat_templates().get("default", ("", ""))
    if template and template != ours.chat_templates().get("default", ("", ""))[0]:
        key = f"data.chat_template={origin}" if origin.endswith(".jinja") else f"data.tokenizer={theirs.main}"
        _refuse_to_drop_template(job, adapter, key)
        notes.append(
            f"{adapter} comes with another chat template than this run uses, in {origin}. "
            "data.chat_template chooses the template."
        )
    return notes


def _refuse_to_drop_template(job: Job, source: str, key: str) -> None:
    """Unless the user has chosen a template, or the data cannot hold chats."""
    is_chosen = job.recipe.data.chat_template or job.recipe.checkpoint.allow_changes
    if (
        not is_chosen
        and not job.recipe.data.target
        and any(x.has_records for x in find_sources(job.recipe.data)[0])
    ):
        raise InputError(
            f"{source} was trained with a chat template that this run would replace by its tokenizer's. Add "
            f"{key}, or checkpoint.allow_changes=true if that is what you want."
        )


def _refusal(source: str, tokens: Sequence[str]) -> InputError:
    listed = json.dumps(list(tokens), ensure_ascii=False)
    fix = f"Begin data.add_tokens with {listed}" if tokens else "Name its tokenizer in data.tokenizer"
    return InputError(
        f"{source} was trained with added tokens that this run lacks, or gives other ids. {fix}, or add "
        "checkpoint.allow_changes=true if that is what you want."
    )
