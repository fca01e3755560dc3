"""`hyperlaunch eval` and `export`, which start from a run folder."""

from pathlib import Path

from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.places import absolute
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run


def evaluate(args: list[str]) -> int:
    parser = Parser("eval")
    parser.add_argument("RUN_DIR", help="the folder that was run.dir in training")
    given = parser.parse(args)
    run = run_to_evaluate(given.RUN_DIR, given.overrides)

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
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help="default: the training precision")
    given = parser.parse(args)
    run_dir = Path(load_run(given.RUN_DIR).run.dir)

    from hyperlaunch.export.command import export

    export(run_dir, Path(absolute(given.OUT_DIR, Path.cwd())), given.dtype)
    return 0
