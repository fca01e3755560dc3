"""What the launcher does and refuses before any rank starts, cheapest first. It changes no run folder.

Only a model that may not fit, the user's own, or one that grows by added tokens makes it import torch.
"""

from dataclasses import replace
from pathlib import Path

import psutil

from hyperlaunch.checkpoint.changes import check_changes, check_steps, data_corrections
from hyperlaunch.checkpoint.disk import EVAL_FILE, METRICS_FILE
from hyperlaunch.checkpoint.manifest import MANIFEST, Damaged, Manifest
from hyperlaunch.checkpoint.provenance import PROVENANCE
from hyperlaunch.checkpoint.resume_point import newest_checkpoint, step_to_go_back_to
from hyperlaunch.checkpoint.revisions import pin_revisions
from hyperlaunch.checkpoint.store import CheckpointStore, locate
from hyperlaunch.config.from_environment import require_variables
from hyperlaunch.config.schema.checks import check_training
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import CONFIG_FILE, load_run
from hyperlaunch.data.load import Data, is_packed, load_data
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.errors import InputError
from hyperlaunch.launch.machine import choose_ranks
from hyperlaunch.launch.notices import say
from hyperlaunch.models.hub.adapter_config import pin_adapter
from hyperlaunch.models.hub.config import builtin_shape
from hyperlaunch.models.hub.files import resolve_pretrained, speaking_of_teacher, weight_files
from hyperlaunch.plan.packing import with_safe_packing
from hyperlaunch.report.trackers import check_installed
from hyperlaunch.runtime.toolchain import check_toolchain

_FITS_ANYWHERE_BYTES = 4 * 2**30


def preflight(run: Run, world_size: int) -> Run:
    """Returns the run with its hub commits and its adapter's settings pinned, and unsafe packing off."""
    check_installed(run.log)
    check_training(run)
    _check_folder(Path(run.run.dir))
    store = CheckpointStore(Path(run.run.dir))
    saved = newest_checkpoint(store, step_to_go_back_to(run, store))
    run = pin_revisions(run, _initial_checkpoint(run.checkpoint.init_from) if saved is None else saved[0])
    run = replace(run, lora=pin_adapter(run.lora, None if saved is None else load_run(saved[0]).lora))
    run = with_safe_packing(run, say)
    if saved is not None:
        check_changes(run, saved[0])
        check_steps(run, saved[1].progress.step)
    data = _prepare(run, world_size, training=True)
    saved = newest_checkpoint(store, step_to_go_back_to(run, store, data.fingerprint))
    length = RunLength(run.train, len(data.train))
    if saved is not None:
        folder, done = saved[0], saved[1].progress
        is_new_data = data_corrections(data, folder, done.data_fingerprint) is None
        if is_new_data:
            check_changes(run, folder, new_data=data)
        length = RunLength(run.train, len(data.train), done.step, 0 if is_new_data else done.num_samples)
    length.check_not_past_the_end()
    run.profile.check_within(length.last_step)
    return run


def preflight_eval(run: Run, world_size: int) -> Run:
    check_eval_data(run.data)
    held_out = "data.eval_path" if run.data.eval_path else "data."
    require_variables(run, "model.", "objective.", held_out)
    run = pin_revisions(run, _with_whole_config(locate(Path(run.run.dir))))
    run = with_safe_packing(run, say, training=False)
    _prepare(run, world_size, training=False)
    return run


def _initial_checkpoint(init_from: str | None) -> Path | None:
    if init_from is None:
        return None
    try:
        return _with_whole_config(locate(Path(init_from)))
    except InputError as error:
        raise InputError(f"checkpoint.init_from: {error}") from None


def _with_whole_config(checkpoint: Path) -> Path | None:
    """None if it is damaged, which the ranks will report."""
    try:
        Manifest.read(checkpoint).check_files(checkpoint, [CONFIG_FILE])
    except Damaged:
        return None
    return checkpoint


def check_eval_data(config: DataConfig) -> None:
    if not config.has_eval:
        raise InputError("There is nothing to evaluate on. Add data.eval_path=FILE.")


def _check_folder(folder: Path) -> None:
    """A run overwrites its config and metrics, so these must not be someone else's."""
    if (folder / MANIFEST).exists() and (folder / ".metadata").exists():
        raise InputError(
            f"run.dir={folder} is a checkpoint. Name its run folder to resume, or start a new run from it "
            "with checkpoint.init_from."
        )
    if CheckpointStore(folder).steps() and not (folder / CONFIG_FILE).exists():
        return  # Only the checkpoints were copied here.
    for name in (CONFIG_FILE, METRICS_FILE, EVAL_FILE, PROVENANCE):
        if (folder / name).exists():
            try:
                load_run(folder)
            except InputError as error:
                raise InputError(
                    f"run.dir={folder} holds a {name} that training would replace. {error}"
                ) from None
            return


def _prepare(run: Run, world_size: int, training: bool) -> Data:
    check_memory = training and run.train.check_memory  # The estimate is one of training.
    device, local_size = choose_ranks(run.launch, run.pass_config)
    check_toolchain(run.pass_config, device)
    pretrained, revision = run.model.pretrained, run.model.revision
    folder = None if pretrained is None else resolve_pretrained(pretrained, weights=False, revision=revision)
    shape = builtin_shape(run.model, folder, run.train.seq_len)
    vocab_size = None if shape is None else shape.vocab_size
    has_more = run.data.add_tokens or run.objective.teacher or run.objective.target
    if shape is None or has_more or (check_memory and not _surely_fits(run, shape, local_size)):
        from hyperlaunch.models.build import build_model

        model = build_model(run, weights=False)
        vocab_size = model.vocab_size
        if check_memory:
            from hyperlaunch.plan.fit import refuse_if_too_large

            refuse_if_too_large(run, model, run.batch_shape(is_packed(run)), world_size, run.hardware)
    # A broken record should not wait for a download of many gigabytes.
    data = load_data(run, folder, vocab_size, show_progress=True, training=training)
    if pretrained is not None:
        weight_files(resolve_pretrained(pretrained, revision=revision))
    if run.objective.teacher is not None:
        with speaking_of_teacher():
            weight_files(resolve_pretrained(run.objective.teacher, revision=run.objective.teacher_revision))
    return data


def _surely_fits(run: Run, shape: ModelConfig, local_size: int) -> bool:
    """A bound far above the need of any layout, which spares small runs the cost of a plan."""
    attention = 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_width
    widths = 4 * shape.dim + attention + 3 * shape.ffn_width
    widths += (shape.num_experts + shape.num_shared_experts) * (3 * shape.expert_width + 1)
    num_parameters = shape.dim * (shape.num_layers * widths + 2 * shape.vocab_size)
    per_token = shape.num_layers * 3 * widths + 4 * shape.vocab_size
    num_tokens = run.train.global_batch_size * run.train.seq_len
    bound = 4 * (10 * num_parameters * local_size + per_token * num_tokens)
    return (
        run.hardware is None
        and not shape.kv_rank
        and bound < min(_FITS_ANYWHERE_BYTES, psutil.virtual_memory().available / 2)
    )
