"""`hyperlaunch data show`."""

from rich.console import Console

from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job


def main(args: list[str]) -> int:
    parser = Parser("data")
    parser.add_argument("action", choices=("show",))
    parser.add_argument("--count", type=int, default=3, metavar="N", help="sequences to print (default: 3)")
    given = parser.parse(args)
    if given.count < 1:
        parser.error(f"--count {given.count} is too small: use 1 or more")
    run = compose(given.overrides)

    from hyperlaunch.data.load import check_sources
    from hyperlaunch.data.show import show
    from hyperlaunch.hub.model_files import resolve_pretrained
    from hyperlaunch.tasks.build import build_task
    from hyperlaunch.tasks.pictures import with_pictures_settled

    check_sources(run.data)
    pretrained, revision = run.model.pretrained, run.model.revision
    pretrained_dir = resolve_pretrained(pretrained, weights=False, revision=revision) if pretrained else None
    job = with_pictures_settled(Job(run))
    job = build_task(job.task).settled(job)
    task = build_task(job.task)
    data = task.load_data(job.data, pretrained_dir, None, show_progress=True)
    if (
        data.shares_prefixes
    ):  # The model or the loss may do without trees. Finding that out can take a capture.
        from hyperlaunch.train.resolve import after_trial

        job = after_trial(job, weights=False)
        data = task.load_data(job.data, pretrained_dir, None, show_progress=True)
    show(job.data, data, pretrained_dir, given.count, Console(), task.name_document)
    return 0
