import pytest
import torch
from torch.utils.flop_counter import register_flop_formula

from hyperlaunch.compat import FLOP_FORMULAS, is_composite
from hyperlaunch.graph.analysis.cost import uncosted_ops
from hyperlaunch.graph.ir import op_table
from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.ir.op_table import Kernel, OpRule, Sharding, flops, is_compute_bound, rule_of
from hyperlaunch.graph.ir.step import Input, InputKind, add_input
from hyperlaunch.graph.sharding.mixing import confine_to_documents
from tests.graph.building import Builder
from tests.layouts import Case
from tests.pairwise import slow
from tests.zoo import Doing, Gpt, Noisy

aten = torch.ops.aten


def custom_op(name, **options):
    op = torch.library.custom_op(
        f"op_table_test::{name}",
        lambda x: x.cumsum(-1),
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
        **options,
    )
    op.register_fake(torch.empty_like)
    return getattr(torch.ops.op_table_test, name).default


def call(op, *args):
    """A step with one call. A tuple among the arguments stands for a tensor of that shape."""
    build = Builder()

    def operand(given):
        if isinstance(given, list):
            return [operand(item) for item in given]
        if isinstance(given, tuple):
            given = build.step.fake(given, torch.bfloat16)
        if not isinstance(given, torch.Tensor):
            return given
        return add_input(build.graph, Input(InputKind.FEED, "x"), build.step.fake(given.shape, given.dtype))

    return build.step, build(op, *map(operand, args))


OFFSETS = torch.zeros(4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("op", "args", "multiplies"),
    [
        (aten.linear.default, [(2, 3, 5), (7, 5)], 2 * 3 * 5 * 7),
        (aten.einsum.default, ["btd,de->bte", [(2, 3, 5), (5, 7)]], 2 * 3 * 5 * 7),
        (aten.conv2d.default, [(2, 3, 8, 8), (5, 3, 3, 3)], 2 * 5 * 6 * 6 * 3 * 3 * 3),
        (aten.conv1d.default, [(2, 6, 8), (6, 1, 3), None, [1], [0], [1], 6], 2 * 6 * 6 * 3),
        (aten._grouped_mm.default, [(32, 16), (4, 16, 8), OFFSETS], 32 * 16 * 8),
        (aten._grouped_mm.default, [(16, 32), (32, 8), OFFSETS], 32 * 16 * 8),
        (aten._grouped_mm.default, [(4, 32, 16), (4, 16, 8)], 4 * 32 * 16 * 8),
    ],
)
def test_products_are_costed_and_kept(op, args, multiplies):
    step, node = call(op, *args)
    assert (flops(node), is_compute_bound(node), uncosted_ops(step)) == (2 * multiplies, True, [])


def test_a_composite_op_without_a_row_costs_what_its_parts_do():
    assert is_composite(aten.tensordot.default)
    assert flops(call(aten.tensordot.default, (3, 5), (5, 7), [1], [0])[1]) == 2 * 3 * 5 * 7


def test_an_unknown_op_is_named_unless_torch_has_its_cost():
    unknown, registered = custom_op("linear"), custom_op("registered")  # the name alone means nothing
    register_flop_formula(registered.overloadpacket)(lambda shape, out_shape: 1000)
    assert uncosted_ops(call(unknown, (3, 5))[0]) == ["op_table_test.linear"]
    step, node = call(registered, (3, 5))
    assert (flops(node), is_compute_bound(node), uncosted_ops(step)) == (1000, True, [])


def test_a_registered_formula_costs_an_op_that_the_table_calls_unknown(monkeypatch):
    arguments = (aten._cdist_forward.default, (3, 5), (4, 5), 2.0, None)
    assert uncosted_ops(call(*arguments)[0]) == ["aten._cdist_forward"]
    monkeypatch.setitem(FLOP_FORMULAS, aten._cdist_forward, lambda *args, out_val: 1000)
    monkeypatch.setattr(op_table, "rule_of", rule_of.__wrapped__)
    step, node = call(*arguments)
    assert (flops(node), uncosted_ops(step)) == (1000, [])


def test_a_random_op_stays_random_whatever_its_name():
    op = custom_op("attention_noise", tags=[torch.Tag.nondeterministic_seeded])
    assert effect(call(op, (3, 5))[1]) is Effect.RANDOM


@pytest.mark.long
@pytest.mark.parametrize("make", [Gpt, slow(Noisy)])
def test_usual_models_are_costed(make):
    assert uncosted_ops(Case(make=make).graph(2)) == []


def test_each_row_names_an_op():
    for name in op_table._RULES:
        namespace, _, op = name.partition("::")
        assert hasattr(getattr(torch.ops, namespace), op.partition(".")[0]), name


def test_one_row_gives_an_op_its_cost_its_sharding_and_leave_to_pack(monkeypatch):
    op = custom_op("scan")
    model = {"make": Doing, "shape": {"what": lambda _, x: op(x)}}

    def known():
        step = Case(**model, packed=True).graph(until="check_regions")
        (node,) = step.graph.find_nodes(op="call_function", target=op)
        return flops(node), is_compute_bound(node), confine_to_documents(step) == []

    assert known() == (0, False, False)
    row = OpRule(Kernel.MATMUL, Sharding.ALONG, mixes=lambda call, num_dims: [-1], flops=lambda node: 5.0)
    monkeypatch.setitem(op_table._RULES, "op_table_test::scan", row)
    rule_of.cache_clear()
    assert known() == (5, True, True)
    sharded = Case({"cp": {"size": 2}}, **model).graph(2, until="context_parallel")
    (node,) = sharded.graph.find_nodes(op="call_function", target=op)
    assert node.meta["val"].shape[1] == 8
