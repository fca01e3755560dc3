"""From a recipe as it was asked for to the job that every command works on.

Only a model that is not built in, or a loss that is not standard, makes this import torch.
"""

import logging
from dataclasses import replace
from functools import cache, partial
from typing import Any

from hyperlaunch.config.job import Job, Sharing
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.sources.find import hub_revisions
from hyperlaunch.data.sources.hub import dataset_commit
from hyperlaunch.data.tokenizer_files import local_tokenizer
from hyperlaunch.errors import CannotCapture, InputError
from hyperlaunch.hub.model_files import local_model, resolve_pretrained
from hyperlaunch.hub.pins import pin, pin_model
from hyperlaunch.machine.urls import Place
from hyperlaunch.models.pretrained.adapter_config import pin_adapter
from hyperlaunch.models.pretrained.config import builtin_shape
from hyperlaunch.tasks.build import build_task, model_of
from hyperlaunch.tasks.pictures import with_pictures_settled
from hyperlaunch.train import sharing

log = logging.getLogger(__name__)

_EAGER = "The eager engine runs each sample by itself."


def resolve(
    job: Job, earlier: Place | None = None, resumes: bool = False, training: bool = True, weights: bool = True
) -> Job:
    """Pin hub commits and an adapter's settings, look for pictures, choose the engine, and settle packing.

    `earlier` is the checkpoint that the job starts from, and with `resumes` it is the run's own. Without
    `weights`, none are downloaded, and a trial makes up the model's buffers.
    """
    job = with_pictures_settled(pin_revisions(job, earlier), training, downloads_data=weights)
    run, stored = job.recipe, load_run(earlier) if earlier and resumes else None
    lora = pin_adapter(run.lora, stored.lora if stored else None, with_tower=bool(run.data.pictures))
    job = job if stored is None else sharing.as_it_began(job, stored)
    kept = None if stored is None or run.checkpoint.allow_changes else stored.data
    return after_trial(job.with_sections(lora=lora), training, weights, kept)


def pin_revisions(job: Job, checkpoint: Place | None) -> Job:
    """The job with a commit in each revision. It keeps those of `checkpoint` for the same repositories."""
    run = job.recipe
    earlier, model, data = run if checkpoint is None else load_run(checkpoint), run.model, run.data
    if model.pretrained is not None and local_model(model.pretrained, model.revision) is None:
        stored = earlier.model.revision if earlier.model.pretrained == model.pretrained else None
        model = replace(
            model, revision=pin_model("model.pretrained", model.pretrained, model.revision, stored)
        )
    if data.tokenizer is not None and data.tokenizer != "bytes" and local_tokenizer(data.tokenizer) is None:
        stored = earlier.data.tokenizer_revision if earlier.data.tokenizer == data.tokenizer else None
        revision = pin_model("data.tokenizer", data.tokenizer, data.tokenizer_revision, stored)
        data = replace(data, tokenizer_revision=revision)
    data = replace(data, revision=_pin_data_sets(data, earlier.data))
    objective = build_task(job.task).pinned(run.objective, earlier.objective)
    return job.with_sections(model=model, data=data, objective=objective)


def _pin_data_sets(data: DataConfig, earlier: DataConfig) -> tuple[str, ...]:
    stored = [(earlier.path[at], revision) for at, revision in hub_revisions(earlier).items()]
    pinned = []
    for at, asked in hub_revisions(data).items():
        # A data set may be named twice, for two subsets. Then its entries are matched in order.
        match = next((entry for entry in stored if entry[0] == data.path[at]), None)
        if match:
            stored.remove(match)
        pinned.append(pin(asked, match[1] if match else None, partial(dataset_commit, data.path[at])))
    return tuple(pinned)


def after_trial(job: Job, training: bool = True, weights: bool = True, kept: DataConfig | None = None) -> Job:
    """One capture tells whether the model needs the eager engine, and whether it keeps documents apart.

    Packing and trees are decided alike for both engines, so that a run which changes its engine keeps its
    data. `kept` is the data of a resume that must keep it too, whatever an upgrade or a new key would change.
    """
    job = with_pictures_settled(job, training, downloads_data=weights)
    job = build_task(job.task).settled(job, downloads_data=weights)
    run, task = job.recipe, build_task(job.task)
    packed, engine, name = task.is_packed(job.data, training), run.pass_config.engine, run.model.pretrained
    folder = None if name is None else resolve_pretrained(name, False, run.model.revision)
    shape = builtin_shape(run.model, folder, run.train.seq_len)
    job = sharing.for_task(job, task) if packed or run.data.share_prefixes else job
    if packed and kept is None:
        job = sharing.without_trees(job, sharing.what_differs_by_recipe(run))
    if shape is not None and task.is_standard and (shape.has_attention or not packed):
        return job
    if job.engine.is_eager and not packed:
        return job
    try:
        job, reason = _tried(job, packed, weights, keeps_trees=kept is not None)
    except CannotCapture as error:
        job = sharing.without_trees(job, _EAGER) if packed else job
        return _on_the_eager_engine(job, str(error))
    except InputError:
        if engine != "eager":
            raise
        return sharing.without_trees(job, _EAGER) if packed else job  # That engine has checks of its own.
    if reason is not None and task.is_packed(_unpacked(job).data, training):  # Its padding is a document.
        job = sharing.without_trees(job, _EAGER)
        return job if engine == "eager" else _on_the_eager_engine(job, reason)
    stays_unpacked = kept is not None and not kept.pack
    if reason is None and stays_unpacked and shape is None and packed and run.data.pack:
        reason = "The run began without it. checkpoint.allow_changes=true turns it on."
    if reason is None:
        return job
    log.warning(f"Packing is off, as with data.pack=false. {reason}")
    return _unpacked(job)


def _unpacked(job: Job) -> Job:
    return job.with_sections(data=replace(job.recipe.data, pack=False, share_prefixes=None))


def _on_the_eager_engine(job: Job, reason: str) -> Job:
    config = job.recipe.pass_config
    if config.engine == "graph":
        raise InputError(f"{reason} Or use engine=auto, which trains this model eagerly.")
    if settings := config.needing_a_graph:
        raise InputError(f"{reason} Or remove {settings[0]}, which needs a captured step, to train eagerly.")
    return replace(job, why_eager=reason) if config.engine == "auto" else job


def _tried(job: Job, packed: bool, weights: bool, keeps_trees: bool) -> tuple[Job, str | None]:
    """The job with what its model means for trees, and why it cannot be packed, if it cannot."""
    import torch

    from hyperlaunch.graph.analysis.document_leaks import CannotPack
    from hyperlaunch.graph.capture.forward import capture, runs_users_code
    from hyperlaunch.graph.ir.garbage_collection import without_collection
    from hyperlaunch.graph.ir.step import CompileSpec
    from hyperlaunch.models.rewrites.rope import length_limits
    from hyperlaunch.passes.forward.pack_documents import CannotBranch, PackDocuments

    with_weights = cache(lambda: model_of(job))

    def fill(*args: Any) -> None:
        with_weights().fill(*args)

    run, cpu = job.recipe, torch.device("cpu")
    target = CompileSpec(run.pass_config, Mesh(), run.batch_shape(packed), Hardware(), torch.float32, cpu)
    with without_collection():
        model = model_of(job, weights=False)
        may_share = packed and run.data.share_prefixes is not False
        step = capture(model.module, target, model.with_trees(may_share).objective)
        if run.data.has_eval and runs_users_code(model.module, model.objective):
            capture(model.module, replace(target, training=False), model.objective)
        if not packed:
            return job, None
        if may_share:
            job = replace(job, sharing=Sharing(length_limits=length_limits(model.module, run.train.seq_len)))
            job = sharing.without_trees(job, None if keeps_trees else sharing.what_differs_in_step(step, run))
        confine = PackDocuments(fill if weights else None).run
        try:
            try:
                confine(step)
            except CannotBranch as error:
                job = sharing.without_trees(job, error.reason)
                model = model_of(job, weights=False)
                if model.objective.has_trees:  # The loss or the recipe demands them.
                    raise
                confine(capture(model.module, target, model.objective))
        except CannotPack as error:
            return job, error.reason
    return job, None
