"""A split of a data set on the Hugging Face hub, fetched once by the `datasets` library.

It is kept in our cache under its commit. So ranks and resumes need neither the library nor the network, and
never get the library's fallback, which is whichever version it downloaded last.
"""

import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from hyperlaunch.data.cache import cached, digest_of
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.hub.downloads import TIMEOUT_S, commit_of, first_line, warn_once
from hyperlaunch.machine.folders import cache_folder

_MOST_CSV_COLUMNS = 1024


@dataclass(frozen=True)
class HubSplit:
    """`split_key` is the config key that gave `split`."""

    name: str
    subset: str | None
    revision: str | None
    split: str
    split_key: str


@dataclass(frozen=True)
class Downloaded:
    """`rows` has, for each slice, the name of its split, its first row and the row after its last."""

    file: Path
    rows: list[tuple[str, int, int]]


def check_installed(name: str) -> None:
    if find_spec("datasets") is None:
        raise InputError(
            f"data.path={name} is no file or folder. To take it from the hub, run: "
            "pip install 'hyperlaunch[datasets]'"
        )


def dataset_commit(name: str, revision: str | None) -> str:
    """Where the branch or tag is on the hub now. Without a network, where it was when we last asked."""
    if commit := commit_of(revision):
        return commit
    from huggingface_hub import HfApi

    last_seen = cache_folder("hub") / "datasets" / name / digest_of(revision or "main")
    try:
        commit = str(HfApi().dataset_info(name, revision=revision, timeout=TIMEOUT_S).sha)
    except Exception as error:  # The client's HTTP library, and so its errors, differ between its versions.
        with suppress(OSError):
            commit = commit_of(last_seen.read_text())
        if commit is None:
            raise _refusal(name, revision, error) from error
        warn_once(
            f"data.path={name}: using commit {commit}, which the hub did not confirm: {first_line(error)}."
        )
        return commit
    with suppress(OSError):
        last_seen.parent.mkdir(parents=True, exist_ok=True)
        last_seen.write_text(commit)
    return commit


def download_split(wanted: HubSplit) -> Downloaded:
    """An Arrow file with the split's records, named so that a message about one of them can be understood."""
    commit = dataset_commit(wanted.name, wanted.revision)
    file_name = f"{wanted.name.replace('/', '--')}.{wanted.split.partition('[')[0]}.arrow"

    def build(folder: Path) -> dict[str, Any]:
        try:
            dataset = _load(wanted, commit, folder / "work")
            _write_arrow(dataset, folder / file_name)
            rows = _rows_of(wanted.split, dataset)
        except InputError:
            raise
        except Exception as error:  # The library passes on the errors of every reader and client under it.
            raise _refusal(wanted.name, wanted.revision, error) from error
        shutil.rmtree(folder / "work")
        return {"rows": rows}

    folder, facts = cached("hub", [wanted.name, commit, wanted.subset, wanted.split], build)
    return Downloaded(folder / file_name, facts["rows"])


def check_disjoint(train: HubSplit, held_out: HubSplit) -> None:
    """Refuse two splits of one data set that share rows."""
    if (train.name, train.subset) != (held_out.name, held_out.subset):
        return
    for first, second in product(download_split(train).rows, download_split(held_out).rows):
        start, stop = max(first[1], second[1]), min(first[2], second[2])
        if first[0] == second[0] and start < stop:
            raise InputError(
                f"data.split={train.split} and data.eval_split={held_out.split} both have rows {start + 1:,} "
                f"to {stop:,} of {train.name}, so those are not held out. Use slices that do not overlap, as "
                f"in data.split={first[0]}[:90%] data.eval_split={first[0]}[90%:]."
            )


def _rows_of(split: str, dataset: Any) -> list[tuple[str, int, int]]:
    import datasets

    sizes = {name: info.num_examples for name, info in dataset.info.splits.items()}
    slices = datasets.ReadInstruction.from_spec(split).to_absolute(sizes)
    return [(each.splitname, each.from_, each.to) for each in slices]


def _load(wanted: HubSplit, commit: str, work: Path) -> Any:
    import datasets

    options = {"revision": commit, "cache_dir": str(work)}
    try:
        builder = datasets.load_dataset_builder(wanted.name, wanted.subset, **options)
    except ValueError:
        _check_subset(wanted, datasets.get_dataset_config_names(wanted.name, **options))
        raise
    _keep_only_split(builder.config.data_files, wanted)
    if builder.name == "csv":
        # Otherwise pandas reads 007 as 7, and NA as a missing value.
        builder.config.converters = dict.fromkeys(range(_MOST_CSV_COLUMNS), str)
        builder.config.na_filter = False
    # The check would miss the splits that were left out.
    builder.download_and_prepare(verification_mode="no_checks")
    try:
        return builder.as_dataset(split=wanted.split)
    except ValueError as error:
        raise InputError(
            f"{wanted.split_key}={wanted.split} selects no part of {wanted.name}: {first_line(error)}. "
            "Write a slice as in train[:1000] or train[:10%]."
        ) from None


def _check_subset(wanted: HubSplit, subsets: list[str]) -> None:
    advice = f"Set data.subset to one of {', '.join(subsets[:20])}{', ...' * (len(subsets) > 20)}."
    if wanted.subset is None and len(subsets) > 1:
        raise InputError(f"data.path={wanted.name} has several subsets. {advice}")
    if wanted.subset is not None and wanted.subset not in subsets:
        hint = did_you_mean(wanted.subset, subsets)
        raise InputError(f"data.subset: {wanted.name} has no subset {wanted.subset}.{hint} {advice}")


def _keep_only_split(files_by_split: dict[Any, Any], wanted: HubSplit) -> None:
    """The library would download every split. `wanted` may join slices, as in `train[:10%]+test`."""
    splits = [str(split) for split in files_by_split]
    named = [part.partition("[")[0].strip() for part in wanted.split.split("+")]
    for split in named:
        if split not in splits:
            raise InputError(
                f"{wanted.split_key}: {wanted.name} has no split {split}.{did_you_mean(split, splits)} "
                f"Set {wanted.split_key} to one of {', '.join(splits)}."
            )
    for split in [split for split in files_by_split if str(split) not in named]:
        del files_by_split[split]


def _write_arrow(dataset: Any, file: Path) -> None:
    import pyarrow
    from datasets.table import embed_table_storage

    # A column of pictures may only name files in the library's cache, which goes.
    has_pictures = "Image(" in repr(dataset.features)
    with pyarrow.ipc.new_stream(str(file), dataset.data.schema) as writer:
        for table in dataset.with_format("arrow").iter(batch_size=64 if has_pictures else 1000):
            writer.write_table(embed_table_storage(table) if has_pictures else table)


def _refusal(name: str, revision: str | None, error: BaseException) -> InputError:
    from huggingface_hub import errors

    causes = list(_causes(error))

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    # `datasets` passes some of the hub's refusals on as text alone.
    if caused_by(errors.GatedRepoError) or " is a gated dataset" in str(error):
        return InputError(
            f"data.path={name} is a gated data set. Accept its terms on its page on the hub, and run "
            "`hf auth login`."
        )
    if caused_by(errors.RevisionNotFoundError) or str(error).startswith("Revision "):
        return InputError(f"data.revision: {name} has no revision {revision}. Use a branch, tag or commit.")
    if caused_by(errors.RepositoryNotFoundError):
        return InputError(
            f"data.path={name} is no file or folder, and the hub has no such data set. Check the name. For a "
            "private one, run `hf auth login`."
        )
    if caused_by(ConnectionError) or caused_by(TimeoutError) or caused_by(socket.gaierror):
        return InputError(
            f"data.path={name} is no file or folder, and the hub cannot be reached: {first_line(error)}. "
            "Check the network and HF_HUB_OFFLINE, or run `hyperlaunch data show` once where there is one."
        )
    return InputError(
        f"data.path={name} could not be loaded from the hub: {first_line(error.__cause__ or error)}. "
        "Start again, or download its files and name them in data.path."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
