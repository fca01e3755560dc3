"""Models as researchers write them train as they are."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from hyperlaunch.config.compose import compose
from hyperlaunch.distributed.world import World
from hyperlaunch.graph.ir.step import tensors, value
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.train.trainer import train
from tests.attention_models import WAYS, Block, Transformer, in_window
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import AXES, USUAL_AXIS, slow
from tests.ranks import on_ranks
from tests.run_folder.saving import read
from tests.train.runs import column, token_file
from tests.train.test_layouts import in_turn
from tests.verify.test_strictness import PASSED, comparison, said_by


class WithTargets(Transformer):
    """Without targets it gives only the last position's logits, as for sampling."""

    def __init__(self):
        super().__init__("causal")

    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        if targets is None:
            return logits[:, [-1], :], None
        return logits, F.cross_entropy(logits.view(-1, 257), targets.view(-1), ignore_index=-1)

    def plainly(self, idx):
        return Transformer.forward(self, idx)


class Hourglass(nn.Module):
    """Blocks that differ, and skips from the first half of them to the second."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(257, 32), nn.Linear(32, 257, bias=False)
        ways = {"causal": 2, "window": 4, "by hand": 1, "soft cap": 2}
        self.blocks = nn.ModuleList(Block(WAYS[way], 8, key_heads) for way, key_heads in ways.items())
        self.skip_weights = nn.Parameter(torch.ones(2))

    def forward(self, tokens):
        x, skips = self.embed(tokens), []
        for number, block in enumerate(self.blocks):
            if number >= 2:
                x = x + self.skip_weights[number - 2] * skips.pop()
            x = block(F.rms_norm(x, (32,)), tokens)
            if number < 2:
                skips.append(x)
        return 30 * torch.sigmoid(self.head(F.rms_norm(x, (32,))).float() / 7.5), {"unused": x}


class Prebuilt(Transformer):
    """Its block mask is made once, by the constructor."""

    def __init__(self):
        mask = create_block_mask(in_window, None, None, 16, 16, "cpu")
        super().__init__(lambda _, q, k, v: flex_attention(q, k, v, block_mask=mask, enable_gqa=True))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("make", "axis"),
    [
        (make, axis) if axis == USUAL_AXIS[feature] else slow(make, axis)
        for make, feature in (
            (WithTargets, "a model that takes targets"),
            (Hourglass, "skips between blocks"),
        )
        for axis in AXES
    ],
)
def test_it_trains_packed_on_every_axis(make, axis, monkeypatch):
    case = Case(AXES[axis], make, plan={}, rows=4, packed=True)
    outcome = on_ranks(2, run_cases, {"": case})[0][""]
    monkeypatch.setattr(WithTargets, "forward", WithTargets.plainly)
    assert_matches(outcome, case.reference())


@pytest.mark.long
def test_a_block_mask_may_be_made_ahead():
    case = Case(make=Prebuilt, rows=2)
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


@pytest.mark.long
@pytest.mark.parametrize("make", [WithTargets, Hourglass])
def test_a_cap_on_the_logits_keeps_the_loss_in_chunks(make):
    step = Case({"loss": {"chunk_mb": 0.01}}, make, length=20).graph()
    shapes = {x.shape for node in step.nodes() for x in tensors(value(node))}
    assert (2, 20, 32) in shapes and not shapes & {(2, 20, 257), (40, 257)}


def verify_flex(world, layouts):
    return [
        said_by(comparison(lambda: Transformer("flex"), keys, packed=True, world=world)) for keys in layouts
    ]


@pytest.mark.slow
@pytest.mark.ranks
def test_flex_with_a_window_and_a_soft_cap_passes_verify_on_every_axis():
    for said in on_ranks(2, verify_flex, ["fsdp.enabled=true", "pp.stages=2", "tp.size=2", "cp.size=2"])[0]:
        assert said.endswith(PASSED)


@pytest.mark.slow
@pytest.mark.ranks
def test_fused_weights_resume_across_tensor_parallelism(tmp_path):
    keys = "model._target_=tests.attention_models.Transformer +model.args.way=causal train.seq_len=8"
    keys += " train.global_batch_size=4 optimizer.lr=0.01 inductor.mode=none launch.device=cpu"
    data = f"data.path={token_file(tmp_path / 'train.npy', 20)}"

    def job(name, *more):
        return train, compose([*keys.split(), data, f"run.dir={tmp_path / name}", *more])

    parts = [job("parts", f"train.steps={steps}", f"tp.size={tp}") for steps, tp in ((2, 2), (4, 1), (6, 2))]
    on_ranks(2, in_turn, [job("whole", "train.steps=6"), *parts])
    assert column(tmp_path / "parts") == pytest.approx(column(tmp_path / "whole"), rel=1e-5)
    fused = [read(open_weights(tmp_path / name), "blocks.0.qkv.weight") for name in ("parts", "whole")]
    torch.testing.assert_close(*fused, rtol=0, atol=1e-4)
