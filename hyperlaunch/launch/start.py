"""Start a job's ranks, and start them again until it is done, stopped or out of restarts."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.checks import usable_node_counts
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.cluster.endpoint import Endpoint
from hyperlaunch.launch.cluster.secret import require_key_for_bucket
from hyperlaunch.launch.machine import choose_ranks, shared_memory_warning
from hyperlaunch.launch.notices import restore_terminal, say
from hyperlaunch.launch.ranks.imports import libraries_of
from hyperlaunch.launch.ranks.processes import NodeLaunch, Preflight, RankProcesses
from hyperlaunch.launch.ranks.round_result import RoundResult, stopped_by
from hyperlaunch.launch.ranks.supervisor import Stopped
from hyperlaunch.launch.run_dir import join_folder, remove_scratch, scratch_folder, take_folder
from hyperlaunch.launch.schedulers import refuse_lone_torchrun, refuse_uncounted_nodes
from hyperlaunch.launch.signals import StopSignals
from hyperlaunch.launch.torchrun.place import under_torchrun
from hyperlaunch.run_folder.held_folder import HeldFolder

if TYPE_CHECKING:
    from hyperlaunch.launch.cluster.many_nodes import ManyNodes


def launch(job: Job, entry: str, *, preflight: Preflight | None = None, own_folder: bool = True) -> int:
    """Call `entry(job, world, supervisor)` in every rank, and return the exit status.

    What fails before the ranks have their work is raised. What fails later is printed.
    """
    if under_torchrun():
        from hyperlaunch.launch.torchrun.rank import this_rank

        if own_folder:
            refuse_lone_torchrun(job.recipe.launch)
        return this_rank().lead(_node_launch(job, entry), preflight, own_folder)
    run = job.recipe
    if own_folder:  # An evaluation gives the same result on any share of the nodes.
        refuse_uncounted_nodes(run.launch)
        require_key_for_bucket(job)
    signals = StopSignals()
    try:
        with signals.installed(), ExitStack() as stack:
            node = _node_launch(job, entry)
            endpoint = (
                Endpoint(run.launch) if run.launch.rdzv_endpoint or run.launch.node_counts[-1] > 1 else None
            )
            folder = None
            if not own_folder:
                stack.enter_context(scratch_folder(node))
            elif endpoint is None or endpoint.is_here:
                folder = stack.enter_context(take_folder(node))
            result = _supervise(node, folder, endpoint, preflight, signals)
            remove_scratch(node, result.message)
    except Stopped as stopped:
        result = stopped_by(stopped.signal)
        say(result.message)
    return result.status


def _node_launch(job: Job, entry: str) -> NodeLaunch:
    run = job.recipe
    with _torch_imported_quietly():
        device, num_local_ranks = choose_ranks(run.launch, run.pass_config)
    node = NodeLaunch(job, entry, device, num_local_ranks, usable_node_counts(run, num_local_ranks))
    if device == "cuda" and num_local_ranks > 1 and (warning := shared_memory_warning()):
        say(warning)
    return node


def _supervise(
    node: NodeLaunch,
    folder: HeldFolder | None,
    endpoint: Endpoint | None,
    preflight: Preflight | None,
    signals: StopSignals,
) -> RoundResult:
    ranks = RankProcesses(node)
    reason_to_leave = None
    with ExitStack() as stack:
        stack.callback(ranks.close)
        ranks.start_together()  # Their imports run beside the preflight and our own.
        ranks.import_ahead(libraries_of(node.job))
        cluster = _many_nodes(node, endpoint) if endpoint else None
        if cluster:
            stack.callback(lambda: cluster.leave(reason_to_leave))
        try:
            with cluster.preparing() if cluster else nullcontext():
                if folder is None and node.scratch is None:
                    # The node with the endpoint has made and locked it by now.
                    folder = stack.enter_context(join_folder(node))
                if preflight:
                    node.job = preflight(node.job, node.node_counts[0] * node.num_local_ranks) or node.job
                # It brings torch, while the ranks are busy.
                import_module("hyperlaunch.launch.cluster.agent")
                ranks.start()
            result = _run_rounds(ranks, folder, cluster, signals)
        except HyperlaunchError as error:
            reason_to_leave = RoundResult(error.exit_status, str(error))
            raise
        except Stopped as stopped:
            reason_to_leave = replace(stopped_by(stopped.signal), again=not (endpoint and endpoint.is_here))
            raise
        reason_to_leave = result if result.failed and not signals.received else None
    return result


def _many_nodes(node: NodeLaunch, endpoint: Endpoint) -> "ManyNodes":
    with _torch_imported_quietly():
        from hyperlaunch.launch.cluster.many_nodes import ManyNodes

    return ManyNodes(node, endpoint)


@contextmanager
def _torch_imported_quietly() -> Iterator[None]:
    """Else its C++ half prints a stack for each connection to a lost node. The ranks keep their warnings."""
    with ExitStack() as restore:
        if "TORCH_CPP_LOG_LEVEL" not in os.environ:
            os.environ["TORCH_CPP_LOG_LEVEL"] = "FATAL"
            restore.callback(os.environ.pop, "TORCH_CPP_LOG_LEVEL")
        yield


def _run_rounds(
    ranks: RankProcesses, folder: HeldFolder | None, cluster: "ManyNodes | None", signals: StopSignals
) -> RoundResult:
    from hyperlaunch.launch.cluster.agent import Agent
    from hyperlaunch.launch.nodes import Nodes, RoundMissed

    nodes = cluster or Nodes(ranks.node.config.timeout_s)
    limit, num_restarts = ranks.node.config.max_restarts, 0
    last_failure = None
    while True:
        if folder is not None:
            _follow_rename(folder, ranks.node)
        try:
            agent = Agent(ranks, nodes, signals, num_restarts)
            agent.run()
            result = agent.result
        except RoundMissed as missed:
            result = missed.result
        if folder is not None and (name := folder.find()) is not None:
            logs = ranks.node.logs
            result = replace(result, message=result.message.replace(str(logs), str(name / logs.name)))
        if result.failed or signals.insisted:
            restore_terminal()
        if result.again and signals.received:
            result = replace(result, again=False) if result.failed else stopped_by(signals.received)
        if result.failed and num_restarts >= limit:
            result = replace(result, again=False)
        if result.failed and (result.detail or result.message) == last_failure:
            say("The same failure came again.")
        elif result.message:
            say(result.detail + result.message)
        if not result.again:
            if result.failed and num_restarts >= limit > 0:
                say(f"Giving up: launch.max_restarts={limit} is used up.")
            return result
        if result.failed:
            num_restarts, last_failure = num_restarts + 1, result.detail or result.message
            say(f"Restarting from the last checkpoint ({num_restarts} of {limit}).")
        ranks.start()


def _follow_rename(folder: HeldFolder, node: NodeLaunch) -> None:
    """The next round's logs and config go by the folder's present name."""
    name = folder.find()
    if name is None:
        raise folder.lost()
    node.job = node.job.in_folder(name)
