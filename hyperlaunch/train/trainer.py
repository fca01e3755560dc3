"""What each rank of `hyperlaunch train` does."""

import logging
from contextlib import closing

from hyperlaunch.config.job import Job
from hyperlaunch.data.load import Data
from hyperlaunch.distributed.world import World
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.optim.build import build_optimizer
from hyperlaunch.optim.groups import assign_groups, describe_groups
from hyperlaunch.optim.schedule import build_schedule
from hyperlaunch.report.display import Display
from hyperlaunch.run_folder.folder import RunFolder
from hyperlaunch.tasks.build import build_task
from hyperlaunch.tasks.task import Launch
from hyperlaunch.train.agreement import check_same_setup
from hyperlaunch.train.callbacks.answering import are_answers_due
from hyperlaunch.train.callbacks.evaluation import is_evaluation_due, reason_to_stop
from hyperlaunch.train.callbacks.standard import StandardCallbacks
from hyperlaunch.train.loop import fit
from hyperlaunch.train.setup import initial_weights, load_model_and_data, settle_compiling, start_engine

log = logging.getLogger(__name__)


def train(job: Job, world: World, supervisor: Supervisor) -> None:
    run, busy = job.recipe, supervisor.busy
    with (
        RunFolder.open(job, world) as folder,
        Display(supervisor.console, run.log.every, folder.with_names) as display,
        folder.in_use(),
    ):
        with busy("comparing the nodes"):
            check_same_setup(job, world)
            folder.check_access()
        with busy("loading the model and the data"):
            task = build_task(job.task)
            model, data = load_model_and_data(job, task, world)
            folder.provenance.note_imports()
        with busy("checking a checkpoint"):
            start = folder.find_start(data, model.pretrained_dir, task.side_models())
        if _is_finished(job, folder, data):
            return
        with busy("checking the weights"):
            weights = initial_weights(job, model, data, folder.weights, start.resumed is not None, world)
            groups = assign_groups(weights.model.module, run.optimizer)
            for line in describe_groups(groups, run.optimizer.lr) if run.optimizer.groups else ():
                log.info(line)
        with busy("compiling"):
            dump_dir = folder.path / "graphs" if run.pass_config.passes.dump else None
            job = settle_compiling(job, task, weights.model, data, start.length.last_step, world)
            engine = start_engine(
                job, task, weights.model, data, world, True, dump_dir, folder.provenance.note_imports
            )
            trimmer = engine.trimmer(task.typical_steps(job, data), start.length.last_step)
        resumed, length = start.resumed.folder if start.resumed else None, start.length
        launch = Launch(
            job, engine, data, weights, folder.path, folder.home, resumed, length.samples_left, supervisor
        )
        with closing(task):
            task.prepare(launch)
            batches = task.batches(launch, folder, trimmer)
            optimizer = build_optimizer(job.optimizer, engine, groups)
            schedule = build_schedule(run.lr_schedule, run.optimizer.lr, length.last_step, run.search_path)
            callbacks = StandardCallbacks(launch, task, folder, display, (engine, optimizer, task))
            with busy("loading a checkpoint"):
                folder.restore(engine, optimizer, callbacks)
            # Only now is the launch accepted. One that was refused has left the folder as it was.
            folder.keep_log(supervisor.log)
            with callbacks.running() as running:
                fit(engine, optimizer, batches, schedule, running)
        folder.sync()
        _say_goodbye(job, folder)


def _is_finished(job: Job, folder: RunFolder, data: Data) -> bool:
    """Whether this launch has nothing to do. It says why."""
    config, start, history = job.recipe.eval, folder.start, folder.evaluations
    if (job.recipe.checkpoint.keep_best or config.patience) and history.has_other_data:
        log.info(
            "Earlier evaluations may have been on other data or of another loss, so later ones are not "
            "compared with them."
        )
    done = start.length.steps_done
    if start.resumed is None or start.goes_back:
        return False
    if data.eval is not None and is_evaluation_due(done, config, start.length, history):
        return False
    if are_answers_due(done, config, folder):
        return False
    if not start.length.steps_left:
        log.info(f"The run has reached {start.length.limit}. Raise that key to go on.")
        return True
    if reason := reason_to_stop(config, history):
        log.info(f"The run has stopped early at step {done}: {reason}. Raise that key to go on.")
    return reason is not None


def _say_goodbye(job: Job, folder: RunFolder) -> None:
    if best := folder.evaluations.best():
        figure = f"lowest evaluation loss is {best.loss:.6f}"
        if folder.evaluations.is_of_rewards:
            figure = f"highest held-out reward is {0.0 - best.loss:.4f}"
        log.info(f"The {figure}, at step {best.step}.")
        if not job.recipe.checkpoint.keep_best and best.step not in folder.store.steps():
            log.info("That step has no checkpoint. checkpoint.keep_best=true keeps one.")
    log.info(f"Done. The run is in {folder.path}.")
