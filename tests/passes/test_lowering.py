"""Attention and the loss are single ops until their own passes, and `differentiate` meets neither."""

import pytest

from hyperlaunch import GraphPass
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import Label, Phase, label
from tests.layouts import Case

WHOLE_OPS = {ops.attend, ops.chunked_cross_entropy, ops.backward_from}


@pytest.mark.long
def test_a_users_pass_sees_the_ops_of_its_place():
    seen = {}

    class Look(GraphPass):
        def __init__(self, after):
            self.name, self.after = f"look_after_{after}", after

        def run(self, step):
            phases = {label(node).phase for node in step.nodes()}
            seen[self.after] = (WHOLE_OPS & {node.target for node in step.nodes()}, phases)

    expected = {
        "chunk_loss": ({ops.attend, ops.chunked_cross_entropy}, {"forward"}),
        "place_stages": ({ops.attend, ops.chunked_cross_entropy}, {"forward"}),
        "lower_attention": ({ops.chunked_cross_entropy}, {"forward"}),
        "lower_loss": ({ops.backward_from}, {"forward", "backward"}),
        "differentiate": (set(), {"forward", "backward"}),
    }
    keys = {"pp": {"stages": 2}, "loss": {"chunk_mb": 0.02}, "passes": {"extra": list(map(Look, expected))}}
    Case(keys, packed=True).graph(2, until="dce")
    assert seen == expected


def test_a_label_takes_text_and_refuses_a_typo():
    assert Label(phase="backward").phase is Phase.BACKWARD
    assert (Label().phase, f"{Label().when}", repr(Label().when)) == ("forward", "every", "'every'")
    with pytest.raises(ValueError, match="backwards"):
        Label(phase="backwards")
