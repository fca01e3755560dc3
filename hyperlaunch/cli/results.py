"""`hyperlaunch eval` and `export`, which start from a run folder."""

from pathlib import Path

from hyperlaunch.checkpoint.choose import choose_checkpoint
from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.places import absolute
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run

_STEP_HELP = "the checkpoint with the lowest evaluation loss, or that of step N; default: the newest"


def evaluate(args: list[str]) -> int:
    parser = Parser("eval")
    parser.add_argument("RUN_DIR", help="the folder that was run.dir in training")
    parser.add_argument("--step", metavar="best|N", help=_STEP_HELP)
    given = parser.parse(args)
    source = given.RUN_DIR if given.step is None else str(_checkpoint(given.RUN_DIR, given.step))
    run = run_to_evaluate(source, given.overrides)

    from hyperlaunch.launch.start import launch
    from hyperlaunch.train.preflight import preflight_eval

    return launch(run, "hyperlaunch.train.evaluate:evaluate_run", preflight=preflight_eval, own_folder=False)


def run_to_evaluate(run_dir: str, overrides: list[str]) -> Run:
    """The stored run on this machine alone, unless the overrides name other nodes.

    The nodes that trained it may be gone, or still be meeting at its endpoint.
    """
    # An override may name another model or tokenizer. The same one gets its commit back from the checkpoint.
    revisions = ("model.revision", "data.tokenizer_revision") if overrides else ()

    def load(*forget: str) -> Run:
        return load_run(run_dir, overrides, (*revisions, *forget))

    stored = load_run(run_dir).launch
    if stored.rdzv_endpoint is None and stored.node_counts[-1] == 1:
        return load()
    run = load("launch.nnodes", "launch.rdzv_endpoint")
    if run.launch.rdzv_endpoint is not None or run.launch.node_counts[-1] > 1:
        return load("launch.rdzv_endpoint")
    forget = ("launch.nnodes", "launch.rdzv_endpoint", "fsdp.replicas")
    run = load(*forget)
    if (run.launch.nproc_per_node or 0) % run.pass_config.min_world_size:  # Its axes spanned nodes.
        return load(*forget, "launch.nproc_per_node")
    return run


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
    given = parser.parse(args)
    checkpoint = _checkpoint(given.RUN_DIR, given.step)
    base = None if given.base is None else Path(absolute(given.base, Path.cwd()))

    from hyperlaunch.export.command import export

    export(
        checkpoint,
        Path(absolute(given.OUT_DIR, Path.cwd())),
        given.dtype,
        given.adapter,
        base,
        given.original_base,
        not given.no_check,
    )
    return 0


def _checkpoint(run_dir: str, step: str | None) -> Path:
    return choose_checkpoint(Path(load_run(run_dir).run.dir), step)
