"""`hyperlaunch eval` and `export`, which start from a run folder."""

from pathlib import Path

from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.job import Job
from hyperlaunch.config.places import absolute
from hyperlaunch.config.stored import load_run, run_to_evaluate
from hyperlaunch.launch.scheduled_keys import with_torchruns_keys
from hyperlaunch.machine.urls import Place, place_of
from hyperlaunch.run_folder.named_step import choose_checkpoint

_STEP_HELP = "the checkpoint with the lowest evaluation loss, or that of step N; default: the newest"


def evaluate(args: list[str]) -> int:
    parser = Parser("eval")
    parser.add_argument("RUN_DIR", help="the folder that was run.dir in training")
    parser.add_argument("--step", metavar="best|N", help=_STEP_HELP)
    given = parser.parse(args)
    source = given.RUN_DIR if given.step is None else str(_checkpoint(given.RUN_DIR, given.step))
    job = Job(with_torchruns_keys(run_to_evaluate(source, given.overrides), given.overrides))

    from hyperlaunch.launch.start import launch
    from hyperlaunch.train.preflight import preflight_eval

    return launch(job, "hyperlaunch.train.evaluate:evaluate_run", preflight=preflight_eval, own_folder=False)


def export(args: list[str]) -> int:
    parser = Parser("export")
    parser.add_argument("RUN_DIR", help="the folder that was run.dir in training")
    parser.add_argument("OUT_DIR", help="the folder to write")
    parser.add_argument("--adapter", action="store_true", help="write a PEFT adapter, and merge nothing")
    parser.add_argument("--step", metavar="best|N", help=_STEP_HELP)
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), help="default: as trained, which is fp32 for an adapter"
    )
    parser.add_argument("--base", metavar="FOLDER", help="where the run's pretrained model has moved to")
    parser.add_argument(
        "--original-base", action="store_true", help="merge a QLoRA adapter into the unrounded weights"
    )
    parser.add_argument(
        "--no-check", action="store_true", help="do not load the export to compare it with the run"
    )
    parser.add_argument(
        "--no-average", action="store_true", help="with train.ema_decay: take the last weights"
    )
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload it to a private repository of the hub")
    parser.add_argument("--public", action="store_true", help="with --push: the repository may be public")
    given = parser.parse(args)
    if given.public and given.push is None:
        parser.error("--public has no effect without --push")
    checkpoint = _checkpoint(given.RUN_DIR, given.step)
    base = None if given.base is None else Path(absolute(given.base, Path.cwd()))
    out = Path(absolute(given.OUT_DIR, Path.cwd()))

    from hyperlaunch.export.push import check_repository, push

    if given.push is not None:  # ahead of the slow imports
        check_repository(given.push, given.public)

    from hyperlaunch.export.command import export

    export(
        checkpoint,
        out,
        given.dtype,
        given.adapter,
        base,
        given.original_base,
        not given.no_check,
        not given.no_average,
    )
    if given.push is not None:
        print(push(out, given.push, given.public))
    return 0


def _checkpoint(run_dir: str, step: str | None) -> Place:
    return choose_checkpoint(place_of(load_run(run_dir).run.dir), step)
