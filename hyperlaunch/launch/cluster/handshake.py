"""Check that a launcher was given the same command as the one on the endpoint's node.

This covers what the launchers themselves must share. The ranks compare the rest of the config, and the data.
"""

from typing import Any

from hyperlaunch.errors import InputError
from hyperlaunch.launch.cluster.endpoint import Endpoint
from hyperlaunch.launch.ranks.processes import NodeLaunch
from hyperlaunch.version import __version__


def describe_launch(node: NodeLaunch) -> dict[str, Any]:
    launch = node.config
    settings = {
        "The version of hyperlaunch": __version__,
        "The command": node.entry,
        "launch.device": node.device,
        "launch.nproc_per_node": node.num_local_ranks,
        "launch.nnodes": launch.nnodes,
        "launch.max_restarts": launch.max_restarts,
        "launch.timeout_s": launch.timeout_s,
        "The set of node counts that the layout and the batch allow": list(node.node_counts),
    }
    return {"settings": settings, "run_dir": node.job.recipe.run.dir}


def check_same_launch(own: dict[str, Any], hosts: dict[str, Any], endpoint: Endpoint) -> None:
    for name, ours in own["settings"].items():
        if (theirs := hosts["settings"].get(name)) != ours:
            raise InputError(
                f"The nodes differ. {name} is {theirs} at {endpoint} and {ours} on {endpoint.own_name}. "
                "Give every node the same command."
            )
