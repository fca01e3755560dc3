"""Refuse a layout that cannot work, from the config alone."""

import math

from hyperlaunch.config.schema.layout import Mesh, check_batch, check_depth, divisors
from hyperlaunch.config.schema.run import Run
from hyperlaunch.errors import InputError


def check_layout(run: Run, world_size: int) -> Mesh:
    """The mesh of `world_size` ranks, if they can share the model and the batch."""
    check_shape(run)
    mesh = Mesh.of(run.pass_config, world_size)
    check_batch(run.batch_shape(packed=False), run.pass_config, mesh)
    return mesh


def usable_node_counts(run: Run, num_local_ranks: int) -> list[int]:
    """The counts within `launch.nnodes` that the layout and the batch allow."""
    counts, refusals = [], []
    for count in run.launch.node_counts:
        try:
            check_layout(run, count * num_local_ranks)
            counts.append(count)
        except InputError as error:
            refusals.append(error)
    if not counts:
        raise refusals[-1]
    return counts


def check_shape(run: Run) -> None:
    """What holds for any number of ranks. Other models are checked once they are built."""
    model, size = run.model, run.pass_config.tp.size
    if not model.is_builtin:
        return
    check_depth(run.pass_config, model.num_layers)
    # A plan of the user's own may leave attention whole.
    if not model.has_attention or run.pass_config.tp.plan:
        return
    for name, count in (("num_heads", model.num_heads), ("num_kv_heads", model.num_kv_heads)):
        if count % size:
            raise InputError(
                f"model.{name}={count} does not divide by tp.size={size}: each rank needs whole heads. "
                f"Use a tp.size among {divisors(math.gcd(model.num_heads, model.num_kv_heads))}."
            )
