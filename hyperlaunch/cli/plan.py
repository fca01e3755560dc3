"""`hyperlaunch plan`."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.text import Text

from hyperlaunch.cli.commands import Parser
from hyperlaunch.cli.outputs import may_write_in, page_file
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.overrides import split_override
from hyperlaunch.config.places import absolute
from hyperlaunch.config.schema.checks import check_layout, check_shape
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.engine.compiling import with_compiling_settled
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.garbage_collection import until_the_command_ends

if TYPE_CHECKING:
    from hyperlaunch.models.built import BuiltModel
    from hyperlaunch.plan.machine import Machine


@until_the_command_ends()
def main(args: list[str]) -> int:
    parser = Parser("plan")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write it as one page")
    parser.add_argument("--dump", metavar="DIR", help="write the graph after each pass")
    parser.add_argument(
        "--search", action="store_true", help="rank the layouts that fit; typed keys stay fixed"
    )
    given = parser.parse(args)
    page = None if given.html is None else page_file(given.html, "plan.html")
    dump_dir = None if given.dump is None else _dump_folder(given.dump)
    run = compose(given.overrides)
    if not given.search:
        check_shape(run)
        if local_size := run.launch.nproc_per_node or (run.hardware and run.hardware.devices_per_node):
            check_layout(run, local_size * run.launch.node_counts[0])

    from hyperlaunch.tasks.build import build_task

    job = Job(run)
    task = build_task(job.task)
    try:
        task.is_packed(job.data)
    except InputError as error:
        raise InputError(f"{error} A plan reads no data, so any file of the same kind will do.") from None

    with _Progress() as progress:
        progress.show("Loading PyTorch")
        from hyperlaunch.plan.advice import advise
        from hyperlaunch.plan.captures import Captures
        from hyperlaunch.plan.estimate import make_plan
        from hyperlaunch.plan.fit import known_at_once
        from hyperlaunch.plan.page import render_page
        from hyperlaunch.plan.search import search
        from hyperlaunch.plan.text import show_advice, show_plan, show_search

        progress.show("Building the model, without its weights")
        job, model, batch, machine = _settled(job)
        captures = Captures(model)
        if given.search:
            typed = _typed_keys(given.overrides)
            found, summary = search(job, model, batch.packed, machine, typed, progress.say)
            plan = found[0][1]
            if dump_dir:
                make_plan(plan.job, model, plan.target.batch, machine, dump_dir)
        else:
            progress.show("Capturing a step", known=known_at_once(job, model, batch, machine))
            plan = make_plan(
                job, captures, batch, machine, dump_dir, lambda done: progress.show(f"Lowering: {done.name}")
            )
    advice = ""
    if given.json:
        fields = plan.to_json()
        if given.search:
            fields["layouts"] = [{"overrides": keys, **each.to_json()} for keys, each in found]
        print(json.dumps(fields, indent=2))
    elif given.search:
        show_search(found, summary, Console())
    else:
        show_plan(plan, Console())
        with _Progress() as progress:
            progress.show("Looking for advice")
            advice = advise(plan, captures, progress.show)
        if advice:
            show_advice(advice, Console())
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(render_page(plan, advice), encoding="utf-8", errors="replace")
        print(f"Wrote {given.html}.", file=sys.stderr)
    return 0


def _settled(job: Job) -> tuple[Job, "BuiltModel", BatchShape, "Machine"]:
    from hyperlaunch.plan.known_models import with_known_shape
    from hyperlaunch.plan.machine import machine_for
    from hyperlaunch.tasks.build import build_task, model_of
    from hyperlaunch.train.resolve import after_trial

    job, machine = with_known_shape(job), machine_for(job)
    job = after_trial(job, weights=False)
    if job.engine.is_eager:
        reason = job.why_eager or "engine=eager captures no step."
        raise InputError(f"{reason} A plan reads the captured step, so only a run can tell what this needs.")
    model = model_of(job, weights=False)
    batch = job.recipe.batch_shape(build_task(job.task).is_packed(job.data))
    if job.recipe.train.epochs is None:  # A plan reads no data, and so takes a job in epochs to be long.
        steps, device = job.recipe.train.steps or 0, machine.hardware.device
        job = with_compiling_settled(job, model, batch, steps, device, machine.world_size)
    return job, model, batch, machine


class _Progress(ExitStack):
    """A spinner on a terminal, which leaves no trace. A user's prints go to standard error meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._console, self._known = Console(stderr=True), ""
        self._status = self._console.status("")

    def __enter__(self) -> Self:
        self.enter_context(redirect_stdout(sys.stderr))
        if self._console.is_terminal:
            self.enter_context(self._status)
        return self

    def show(self, line: str, known: str = "") -> None:
        """What is `known` stays in view."""
        self._known = known or self._known
        self._status.update(Text(f"{line}\n{self._known}".strip()))

    def say(self, line: str) -> None:
        """Also in a log."""
        self.show(line)
        if not self._console.is_terminal:
            print(line)


def _typed_keys(overrides: list[str]) -> set[str]:
    typed = {split_override(override)[0] for override in overrides}
    return {name for name in KEYS if {name, name.partition(".")[0]} & typed}


def _dump_folder(name: str) -> Path:
    folder = Path(absolute(name, Path.cwd()))
    if not name or not may_write_in(folder):
        raise InputError(f"--dump {name}: no folder can be written there. Name one such as graphs.")
    return folder
