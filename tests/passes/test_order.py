import pytest
import torch

from hyperlaunch import GraphPass, PassConfig, PassPipeline
from hyperlaunch.config.schema.pass_config import OPTIONAL_PASSES
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.ir import ops
from tests.layouts import Case


def sinks(step):
    return [node for node in step.nodes() if node.target is ops.set_gradient]


class DropsGradient(GraphPass):
    name = "drops"

    def run(self, step):
        step.graph.erase_node(sinks(step)[0])


class MovesTooEarly(GraphPass):
    name = "moves"

    def run(self, step):
        next(iter(step.graph.nodes)).append(sinks(step)[0])


class Fails(GraphPass):
    name = "fails"

    def run(self, step):
        raise KeyError("oops")


class PlainFx(GraphPass):
    name = "plain_fx"
    requires = ("fsdp",)

    def run(self, step):
        sink = sinks(step)[0]
        with step.graph.inserting_before(sink):
            sink.update_arg(0, step.graph.call_function(torch.ops.aten.neg.default, (sink.args[0],)))


def with_pass(name, after="fsdp"):
    return Case({"passes": {"extra": [{"_target_": f"{__name__}.{name}", "after": after}]}})


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("DropsGradient", r"The pass drops broke the graph: the result for \S+ is gone"),
        ("MovesTooEarly", r"The pass moves broke the graph: \S+ reads \S+ before it is made"),
        ("Fails", r"The pass fails failed at \S+test_order.py:\d+: KeyError"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(name, message):
    with pytest.raises(HyperlaunchError, match=message):
        with_pass(name).graph(2)


@pytest.mark.long
def test_a_pass_may_use_plain_fx():
    assert (
        sum(
            sink.args[0].target is torch.ops.aten.neg.default for sink in sinks(with_pass("PlainFx").graph(2))
        )
        == 1
    )


@pytest.mark.parametrize(
    ("name", "after", "message"),
    [
        ("PlainFx", "dce", "needs fsdp to run before it"),
        ("PlainFx", "fsd", "Did you mean fsdp"),
        ("sinks", "dce", "is no pass"),
    ],
)
def test_a_wrong_place_or_class_is_refused(name, after, message):
    with pytest.raises(InputError, match=message):
        PassPipeline.from_config(with_pass(name, after).config)


def test_each_optional_pass_can_be_disabled():
    def names(**keys):
        config = PassConfig(tp={"size": 2}, **keys)
        return {graph_pass.name for graph_pass in PassPipeline.from_config(config).passes}

    assert names() - names(passes={"disable": list(OPTIONAL_PASSES)}) == set(OPTIONAL_PASSES)


@pytest.mark.long
def test_each_pass_is_reported_and_dumped(tmp_path):
    case = Case({"inductor": {"mode": "regional"}})
    passes = PassPipeline.from_config(case.config).passes[1:]
    reports = PassPipeline(passes).run(case.graph(2, "check_regions"), dump_dir=tmp_path)
    assert [report.name for report in reports if report.effect] == [graph_pass.name for graph_pass in passes]
    files = sorted(tmp_path.iterdir())
    assert len(files) == len(passes) + 1
    assert "all_gather[fsdp]" in files[-1].read_text()
    assert "## region_" in files[-1].read_text()
