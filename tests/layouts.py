"""Compare a layout with plain eager PyTorch, and build graphs without processes."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.graph.capture.attention import written_out
from hyperlaunch.graph.capture.forward import capture
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.models import llama
from hyperlaunch.nn.flex import intercept_flex_attention
from hyperlaunch.nn.logits import logits_in
from hyperlaunch.nn.slices import copy_slice
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.train.custom_loop import Step

SMALL = {
    "vocab_size": 257,
    "dim": 32,
    "num_layers": 2,
    "num_heads": 4,
    "num_kv_heads": 2,
    "tie_embeddings": True,
}


def small_llama(**shape):
    return llama.Llama(ModelConfig(**{**SMALL, "ffn_dim": 44, **shape}))


@dataclass
class Case:
    """A model, a batch and the keys of a PassConfig. Inductor is off unless the keys say otherwise."""

    keys: dict = field(default_factory=dict)
    make: object = small_llama
    shape: dict = field(default_factory=dict)
    plan: dict = field(default_factory=llama.PARALLEL_PLAN.copy)
    rows: int = 12
    micro: int = 2
    length: int = 16
    packed: bool = False
    counted: tuple = ()

    @property
    def config(self):
        return PassConfig(**{"inductor": {"mode": "none"}, "precision": "fp32", **self.keys})

    @property
    def batch(self):
        return BatchShape(self.rows, self.micro, self.length, self.packed)

    def model(self):
        """Weights of some size, so that no term of a gradient is too small to matter."""
        torch.manual_seed(0)
        model = self.make(**self.shape)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.normal_(1.0 if parameter.dim() == 1 else 0.0, 0.2)
        return model

    def data(self):
        """Tokens, labels with another number counted in each row, and positions."""
        random = torch.Generator().manual_seed(1)
        tokens, labels = torch.randint(257, (2, self.rows, self.length), generator=random)
        counts = self.counted or torch.randint(self.length + 1, (self.rows,), generator=random).tolist()
        for row, count in zip(labels, counts, strict=True):
            row[torch.randperm(self.length, generator=random)[count:]] = -100
        if not self.packed:
            return tokens, labels, None
        places = torch.arange(self.length).expand(self.rows, -1)
        begins = torch.rand(self.rows, self.length, generator=random) < min(0.2, 8 / self.length)
        return tokens, labels, places - (places * begins).cummax(1).values

    def graph(self, world_size=1, until=None, hardware=None, training=True):
        """The step after the pass `until`, or after all, with no process and no memory."""
        hardware = hardware or Hardware()
        target = CompileSpec.of(self.config, self.batch, world_size, hardware, torch.device("cpu"))
        with torch.device("meta"):
            model = self.make(**self.shape)
        step = capture(model, replace(target, training=training))
        passes = PassPipeline.from_config(self.config, self.plan).passes
        names = [graph_pass.name for graph_pass in passes]
        PassPipeline(passes[: names.index(until) + 1 if until else None]).run(step)
        return step

    def step(self, world, **options):
        model = self.model()
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}

        def fill(name, offsets, out):
            copy_slice(tensors[name], offsets, out)

        return Step.build(
            model, self.config, self.batch, world, fill=fill, parallel_plan=self.plan, **options
        )

    def feed(self, step):
        return [x[step.rows.start : step.rows.stop] for x in self.data() if x is not None]

    def reference(self):
        """The loss and gradients of one plain process, which runs each document alone."""
        model, (tokens, labels, positions) = self.model(), self.data()
        documents = [(tokens, labels)]
        if positions is not None:
            starts = (positions.flatten() == 0).nonzero().flatten()[1:].tolist()
            documents = [
                (x[None], y[None])
                for x, y in zip(*(t.flatten().tensor_split(starts) for t in (tokens, labels)), strict=True)
            ]
        with intercept_flex_attention(written_out.flex_attention):  # which torch cannot differentiate here
            logits = [(logits_in(model, model(x), x.shape), y) for x, y in documents]
        loss = sum(F.cross_entropy(x.flatten(0, 1), y.flatten(), reduction="sum") for x, y in logits)
        loss = loss / (labels >= 0).sum()
        loss.backward()
        return loss.item(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def run_cases(world, cases):
    """On each rank: for each case the loss, norm and whole gradients of its second step."""
    outcomes = {}
    for name, case in cases.items():
        try:
            step = case.step(world)
            for _ in range(2):  # the second step meets reused buffers
                result = step(*case.feed(step), index=1)
            outcomes[name] = (result.loss.item(), result.grad_norm.item(), dict(step.gradients()))
        except Exception as error:
            error.add_note(f"in the case {name}")
            raise
    return outcomes


def assert_matches(outcome, reference):
    (loss, norm, gradients), (expected_loss, expected) = outcome, reference
    assert abs(loss - expected_loss) <= 1e-5 * abs(expected_loss)
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
    expected_norm = torch.stack([gradient.norm() for gradient in expected.values()]).norm().item()
    assert abs(norm - expected_norm) <= 1e-4 * expected_norm


def launches(step, kind=None, axis=None):
    found = [node for node in step.nodes() if node.target is ops.launch]
    return [node for node in found if kind in (None, node.args[0].kind) and axis in (None, node.args[0].axis)]
