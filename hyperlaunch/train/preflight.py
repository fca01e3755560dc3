"""What the launcher does and refuses before any rank starts, cheapest first. It changes no run folder.

Only a model that may not fit, the user's own, or one that grows by added tokens makes it import torch.
"""

from functools import partial

import psutil

from hyperlaunch.config.from_environment import require_variables
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.checks import check_training
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.config.stored import CONFIG_FILE, load_run
from hyperlaunch.data.eval_prompts import encode_eval_prompts
from hyperlaunch.data.load import Data
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.engine.compiling import as_if_short
from hyperlaunch.engine.toolchain import check_toolchain
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import resolve_pretrained, weight_files
from hyperlaunch.launch.machine import choose_ranks
from hyperlaunch.machine.urls import Place, Url, place_of
from hyperlaunch.models.pretrained.config import builtin_shape
from hyperlaunch.optim.schedule import build_schedule
from hyperlaunch.report.trackers import check_installed
from hyperlaunch.run_folder.changes import check_changes, check_steps
from hyperlaunch.run_folder.checkpoint.bucket_store import store_at
from hyperlaunch.run_folder.checkpoint.locate import locate
from hyperlaunch.run_folder.checkpoint.manifest import MANIFEST, Damaged, Manifest
from hyperlaunch.run_folder.disk import EVAL_FILE, METRICS_FILE
from hyperlaunch.run_folder.provenance import PROVENANCE
from hyperlaunch.run_folder.resume import decide_start, newest_checkpoint, step_to_go_back_to
from hyperlaunch.tasks.build import build_task, model_of
from hyperlaunch.train.resolve import resolve

_FITS_ANYWHERE_BYTES = 4 * 2**30


def preflight(job: Job, world_size: int) -> Job:
    """Returns the job as it is resolved."""
    check_installed(job.recipe.log)
    check_training(job.recipe)
    _check_folder(job.folder)
    store = store_at(job.folder)
    saved = newest_checkpoint(store, step_to_go_back_to(job, store))
    if saved is None:
        job = resolve(job, _initial_checkpoint(job.recipe.checkpoint.init_from))
    else:
        job = resolve(job, saved.folder, resumes=True)
        check_changes(job.recipe, saved.folder)  # Ahead of any download.
        check_steps(job.recipe, saved.step)
    run, data = job.recipe, _prepare(job, world_size, training=True)
    last_step = decide_start(job, store, data, partial(newest_checkpoint, store)).length.last_step
    run.profile.check_within(last_step)
    build_schedule(run.lr_schedule, run.optimizer.lr, last_step, run.search_path)
    return job


def preflight_eval(job: Job, world_size: int) -> Job:
    check_eval_data(job.recipe.data)
    held_out = "data.eval_path" if job.recipe.data.eval_path else "data."
    require_variables(job.recipe, "model.", "objective.", held_out)
    job = resolve(job, _with_whole_config(locate(job.folder)), training=False)
    _prepare(job, world_size, training=False)
    return job


def _initial_checkpoint(init_from: str | None) -> Place | None:
    if init_from is None:
        return None
    try:
        if isinstance(source := place_of(init_from), Url):
            source.check()
        return _with_whole_config(locate(source))
    except InputError as error:
        raise InputError(f"checkpoint.init_from: {error}") from None


def _with_whole_config(checkpoint: Place) -> Place | None:
    """None if it is damaged, which the ranks will report."""
    try:
        Manifest.read(checkpoint).check_files(checkpoint, [CONFIG_FILE])
    except Damaged:
        return None
    return checkpoint


def check_eval_data(config: DataConfig) -> None:
    if not config.has_eval:
        raise InputError("There is nothing to evaluate on. Add data.eval_path=FILE.")


def _check_folder(folder: Place) -> None:
    """A run overwrites its config and metrics, so these must not be someone else's."""
    if (folder / MANIFEST).exists() and (folder / ".metadata").exists():
        raise InputError(
            f"run.dir={folder} is a checkpoint. Name its run folder to resume, or start a new run from it "
            "with checkpoint.init_from."
        )
    if store_at(folder).steps() and not (folder / CONFIG_FILE).exists():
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


def _prepare(job: Job, world_size: int, training: bool) -> Data:
    run, task = job.recipe, build_task(job.task)
    device, local_size = choose_ranks(run.launch, run.pass_config)
    job = as_if_short(job, device)  # It then needs no compiler, and the most memory. The ranks settle that.
    if not job.engine.is_eager:
        check_toolchain(job.engine.passes, device)
    # The estimate is one of training a captured step.
    check_memory = training and run.train.check_memory and not job.engine.is_eager
    pretrained, revision = run.model.pretrained, run.model.revision
    folder = None if pretrained is None else resolve_pretrained(pretrained, weights=False, revision=revision)
    shape = builtin_shape(run.model, folder, run.train.seq_len)
    vocab_size = None if shape is None else shape.vocab_size
    has_more = run.data.add_tokens or not task.is_standard
    if shape is None or has_more or (check_memory and not _surely_fits(job, shape, local_size)):
        model = model_of(job, weights=False, task=task)
        vocab_size = model.vocab_size
        if check_memory:
            from hyperlaunch.plan.fit import refuse_if_too_large

            batch = run.batch_shape(task.is_packed(job.data))
            refuse_if_too_large(job, model, batch, world_size, run.hardware)
    # A broken record should not wait for a download of many gigabytes.
    data = task.load_data(job.data, folder, vocab_size, show_progress=True, training=training)
    if run.eval.prompts:
        encode_eval_prompts(run, load_tokenizer(find_tokenizer(run.data, folder)), data, vocab_size)
    if pretrained is not None:
        weight_files(resolve_pretrained(pretrained, revision=revision))
    task.side_models()
    return data


def _surely_fits(job: Job, shape: ModelConfig, local_size: int) -> bool:
    """A bound far above the need of any layout, which spares small runs the cost of a plan."""
    attention = 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_width
    widths = 4 * shape.dim + attention + 3 * shape.ffn_width
    widths += (shape.num_experts + shape.num_shared_experts) * (3 * shape.expert_width + 1)
    num_parameters = shape.dim * (shape.num_layers * widths + 2 * shape.vocab_size)
    per_token = shape.num_layers * 3 * widths + 4 * shape.vocab_size
    num_tokens = job.recipe.train.global_batch_size * job.recipe.train.seq_len
    bound = 4 * (10 * num_parameters * local_size + per_token * num_tokens)
    return (
        job.recipe.hardware is None
        and not shape.kv_rank
        and bound < min(_FITS_ANYWHERE_BYTES, psutil.virtual_memory().available / 2)
    )
