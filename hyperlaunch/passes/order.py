"""The order of the passes, and running them."""

import inspect
import itertools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.pass_config import ExtraPass, PassConfig
from hyperlaunch.errors import HyperlaunchError, InputError, did_you_mean
from hyperlaunch.graph.analysis.document_leaks import ReadBuffer
from hyperlaunch.graph.analysis.loss_terms import added_terms, without_gradient
from hyperlaunch.graph.capture.findings import CaptureFindings
from hyperlaunch.graph.capture.forward import capture_with_findings
from hyperlaunch.graph.ir import verifier
from hyperlaunch.graph.ir.folded import NeedsEveryBlock
from hyperlaunch.graph.ir.printing import describe
from hyperlaunch.graph.ir.regions import regions_of
from hyperlaunch.graph.ir.source import raised_at
from hyperlaunch.graph.ir.step import CompileSpec, StepGraph
from hyperlaunch.objectives.terms import Objective
from hyperlaunch.passes.base import GraphPass, PassReport
from hyperlaunch.passes.folding.fold import fold
from hyperlaunch.passes.folding.repeats import find_repeats
from hyperlaunch.passes.folding.unfold import unfold
from hyperlaunch.passes.forward.check_regions import CheckRegions
from hyperlaunch.passes.forward.chunk_loss import ChunkLoss
from hyperlaunch.passes.forward.context_parallel import ContextParallel
from hyperlaunch.passes.forward.differentiate import Differentiate
from hyperlaunch.passes.forward.exchange_recurrent import ExchangeRecurrent
from hyperlaunch.passes.forward.float8 import Float8
from hyperlaunch.passes.forward.fuse_adapters import FuseAdapters
from hyperlaunch.passes.forward.fuse_projections import FuseProjections
from hyperlaunch.passes.forward.lower_attention import LowerAttention
from hyperlaunch.passes.forward.lower_experts import LowerExperts
from hyperlaunch.passes.forward.lower_loss import LowerLoss
from hyperlaunch.passes.forward.lower_recurrent import LowerRecurrent
from hyperlaunch.passes.forward.pack_documents import PackDocuments
from hyperlaunch.passes.forward.place_stages import PlaceStages, reads_another_virtual_stage
from hyperlaunch.passes.forward.slice_tokens import SliceTokens
from hyperlaunch.passes.forward.tensor_parallel import TensorParallel
from hyperlaunch.passes.joint.canonicalize import Canonicalize
from hyperlaunch.passes.joint.cheap_recompute import CheapRecompute
from hyperlaunch.passes.joint.dce import DeadCodeElimination
from hyperlaunch.passes.joint.fsdp import Fsdp
from hyperlaunch.passes.joint.host_embedding import HostEmbedding
from hyperlaunch.passes.joint.pipeline import Pipeline
from hyperlaunch.passes.joint.quantize import Quantize
from hyperlaunch.passes.joint.recompute import Recompute
from hyperlaunch.passes.joint.reshard_after_forward import ReshardAfterForward
from hyperlaunch.passes.joint.widen_products import WidenProducts
from hyperlaunch.passes.rank.audit import Audit
from hyperlaunch.passes.rank.bucketing import Bucketing
from hyperlaunch.passes.rank.fuse_accumulation import FuseAccumulation
from hyperlaunch.passes.rank.launch_and_wait import LaunchAndWait
from hyperlaunch.passes.rank.offload import Offload
from hyperlaunch.passes.rank.overlap import Overlap
from hyperlaunch.passes.rank.regional_inductor import RegionalInductor
from hyperlaunch.passes.rank.ring_matmuls import RingMatmuls
from hyperlaunch.passes.rank.simplify_collectives import SimplifyCollectives
from hyperlaunch.user_code.targets import import_target


def _built_in(
    config: PassConfig, parallel_plan: Mapping[str, str], fill: ReadBuffer | None
) -> list[tuple[GraphPass, bool]]:
    """Every pass in order, and whether this config uses it."""
    return [
        # These see the forward graph, in the ops that the model called.
        (CheckRegions(), True),
        (PackDocuments(fill), True),
        (ContextParallel(), config.cp.size > 1),
        (TensorParallel(config.tp.plan or parallel_plan), config.tp.size > 1),
        (ChunkLoss(), True),
        (PlaceStages(), config.pp.stages > 1),
        (SliceTokens(), config.recompute.slice_tokens is not None),
        (Float8(), config.precision == "fp8"),
        (FuseProjections(), True),
        (FuseAdapters(), True),
        # These write the larger ops out in the device's own, and then run autograd.
        (ExchangeRecurrent(), config.cp.size > 1),
        (LowerAttention(), True),
        (LowerRecurrent(), True),
        (LowerExperts(), True),
        (LowerLoss(), True),
        (Differentiate(), True),
        # These see forward and backward as one graph.
        (DeadCodeElimination(), True),
        (Canonicalize(), True),
        (Quantize(), True),
        (HostEmbedding(), True),
        (Fsdp(), True),
        (WidenProducts(), True),
        (ReshardAfterForward(), config.reshards),
        (CheapRecompute(), True),
        (Recompute(), True),
        (Pipeline(), config.pp.stages > 1),
        # These see what a rank runs.
        (SimplifyCollectives(), True),
        (FuseAccumulation(), True),
        (LaunchAndWait(), True),
        (Bucketing(), config.bucketing.enabled),
        (Offload(), config.offload.activations or config.offload.weights),
        (Overlap(), config.overlap.enabled),
        (RingMatmuls(), config.tp.size > 1 and config.tp.rings is not False),
        (RegionalInductor(), config.inductor.mode != "none"),
        (Audit(), True),
    ]


class PassPipeline:
    """Passes in order. The graph is verified after each."""

    def __init__(self, passes: Sequence[GraphPass]) -> None:
        self.passes = list(passes)
        names = [graph_pass.name for graph_pass in self.passes]
        for index, graph_pass in enumerate(self.passes):
            if graph_pass.name in names[:index]:
                raise InputError(f"Two passes are called {graph_pass.name}. Give yours another name.")
            for needed in graph_pass.requires:
                if needed not in names[:index]:
                    raise InputError(
                        f"The pass {graph_pass.name} needs {needed} to run before it. Move it later."
                    )

    @classmethod
    def from_config(
        cls,
        pass_config: PassConfig,
        parallel_plan: Mapping[str, str] | None = None,
        *,
        search_path: Sequence[str | Path] = (),
        fill: ReadBuffer | None = None,
    ) -> "PassPipeline":
        """The passes that the config asks for. `search_path` holds folders to import `passes.extra` from.

        `fill` gives the values of the model's buffers.
        """
        listed = _built_in(pass_config, parallel_plan or {}, fill)
        num_behind: dict[str, int] = {}
        for extra in pass_config.passes.extra:
            names = [graph_pass.name for graph_pass, _ in listed]
            if extra.after not in names:
                raise InputError(
                    f"passes.extra places {extra.target} after {extra.after}, which is no pass."
                    f"{did_you_mean(extra.after, names)} The order is: {', '.join(names)}."
                )
            num_behind[extra.after] = num_behind.get(extra.after, 0) + 1
            listed.insert(
                names.index(extra.after) + num_behind[extra.after], (_load(extra, search_path), True)
            )
        return cls(
            [each for each, is_used in listed if is_used and each.name not in pass_config.passes.disable]
        )

    @staticmethod
    def capture(
        model: nn.Module, target: CompileSpec, objective: Objective
    ) -> tuple[StepGraph, CaptureFindings, PassReport]:
        """The step that the first pass gets."""
        started = time.perf_counter()
        step, findings = capture_with_findings(model, for_capture(target), objective)
        seconds, effect = time.perf_counter() - started, f"{len(step.blocks)} repeated blocks"
        return retarget(step, target), findings, PassReport("capture", seconds, effect, len(step.graph.nodes))

    def run(
        self,
        step: StepGraph,
        on_pass: Callable[[PassReport], None] | None = None,
        dump_dir: Path | None = None,
        part: slice = slice(None),
    ) -> list[PassReport]:
        """Apply the passes, or a `part` of them, to `step`, in place."""
        reports = []
        _dump(step, None if part.start else dump_dir, "00_capture")
        numbered = list(enumerate(self.passes, start=1))[part]
        for is_by_block, group in itertools.groupby(numbered, lambda x: _works_by_block(x[1], step.target)):
            span = list(group)
            done = self._run_folded(step, span) if is_by_block and dump_dir is None else None
            for report in done or (self._run_one(step, *each, dump_dir) for each in span):
                reports.append(report)
                if on_pass:
                    on_pass(report)
        return reports

    def _run_folded(self, step: StepGraph, span: list[tuple[int, GraphPass]]) -> list[PassReport] | None:
        """Lower a few blocks for all that are alike. None, with `step` as it was, if that cannot be done."""
        started = time.perf_counter()
        is_slow = any(_records_again(graph_pass, step.target) for _, graph_pass in span)
        if not is_slow or not (repeats := find_repeats(step)):
            return None
        folded = fold(step, repeats)
        try:
            reports = [self._run_one(folded, *each, None) for each in span]
            unfold(folded, repeats, step)
        except (NeedsEveryBlock, InputError):  # A refusal must be true of the whole model.
            return None
        if fault := next(verifier.faults(folded, Counter()), None):
            raise HyperlaunchError(f"The copies of repeated blocks broke the graph: {fault}.")
        vars(step).update({name: getattr(folded, name) for name in vars(step)})
        count = sum(len(period) for repeat in repeats for period in repeat[1:-1])
        seconds = time.perf_counter() - started - sum(report.seconds for report in reports)
        effect = f"{count} blocks are copies, which {span[0][1].name} to {span[-1][1].name} did not count"
        return [*reports, PassReport("copy_blocks", seconds, effect, len(step.graph.nodes))]

    def _run_one(
        self, step: StepGraph, number: int, graph_pass: GraphPass, dump_dir: Path | None
    ) -> PassReport:
        results, num_terms = verifier.results(step), len(added_terms(step.graphs[0]))
        is_too_late = _is_between_lowering_and_autograd(self.passes[:number], step)
        num_in_loss = len(without_gradient(step.graph)) if is_too_late else 0
        started = time.perf_counter()
        effect = _reason_to_skip(graph_pass, self.passes[number:]) or _apply(graph_pass, step)
        seconds = time.perf_counter() - started
        _dump(step, dump_dir, f"{number:02}_{graph_pass.name}")
        if fault := next(verifier.faults(step, results), None):
            raise HyperlaunchError(f"The pass {graph_pass.name} broke the graph: {fault}.")
        if len(added_terms(step.graphs[0])) > num_terms:
            _check_place_of_term([each.name for each in self.passes[:number]], step)
        if is_too_late and len(without_gradient(step.graph)) > num_in_loss:
            raise InputError(
                f"The pass {graph_pass.name} changes the loss after lower_loss, where the gradient would "
                "not follow. In passes.extra, give it after: pack_documents."
            )
        return PassReport(graph_pass.name, seconds, effect, sum(len(g.nodes) for g in step.graphs))


def for_capture(target: CompileSpec) -> CompileSpec:
    """All that a capture may depend on. It knows no layout, so one serves them all."""
    config = PassConfig(moe=target.config.moe)
    return CompileSpec(config, Mesh(), target.batch, Hardware(), target.dtype, target.device, target.training)


def retarget(step: StepGraph, target: CompileSpec) -> StepGraph:
    """Give a captured step its layout. Capture has settled the keys of `moe`."""
    step.target = replace(target, config=replace(target.config, moe=step.target.config.moe))
    return step


def _works_by_block(graph_pass: GraphPass, target: CompileSpec) -> bool:
    """Whether what it does to a block depends only on that block and its neighbours, and not on the depth."""
    if isinstance(graph_pass, Recompute):
        return not target.config.chosen_by_memory and target.config.recompute.budget_mb is None
    weigh_all = PlaceStages, Pipeline, Bucketing, Offload, Overlap, RingMatmuls, RegionalInductor, Audit
    return _is_built_in(graph_pass) and not isinstance(graph_pass, weigh_all)


def _records_again(graph_pass: GraphPass, target: CompileSpec) -> bool:
    """These run every op on fake tensors, which takes most of the time."""
    if isinstance(graph_pass, PackDocuments):
        return target.batch.packed
    return isinstance(graph_pass, ContextParallel | TensorParallel | Differentiate)


def _is_between_lowering_and_autograd(passes: Sequence[GraphPass], step: StepGraph) -> bool:
    """Of the last of `passes`, in a step that has a backward."""
    names = [each.name for each in passes]
    return step.target.training and LowerLoss.name in names[:-1] and Differentiate.name not in names


def _check_place_of_term(names: list[str], step: StepGraph) -> None:
    """A term of the loss is the same on every layout only if the passes that shard the model see it.

    `names` are the passes so far, of which the last has added a term.
    """
    if names[-1] == LowerLoss.name or Differentiate.name in names:
        return
    if LowerLoss.name in names:
        raise InputError(
            f"The pass {names[-1]} adds a term to the loss after lower_loss, where it would get no gradient. "
            "In passes.extra, give it after: pack_documents."
        )
    missed = [name for name in (ContextParallel.name, TensorParallel.name) if name in names]
    if PlaceStages.name in names and any(
        reads_another_virtual_stage(step, x) for x in added_terms(step.graph)
    ):
        missed.append(PlaceStages.name)
    if missed:
        raise InputError(
            f"The pass {names[-1]} adds a term to the loss after {missed[0]}, where a rank has only "
            "part of the model's values. In passes.extra, give it after: pack_documents."
        )


def _is_built_in(graph_pass: GraphPass) -> bool:
    return type(graph_pass).__module__.startswith(f"{__package__}.")


def _reason_to_skip(graph_pass: GraphPass, later: Sequence[GraphPass]) -> str:
    """A user's pass may count on one matmul and one collective for each layer."""
    own = [each.name for each in later if not _is_built_in(each)]
    if own and isinstance(graph_pass, FuseProjections | FuseAdapters):
        return f"left out, so that {own[0]} sees each layer by itself"
    return ""


def _apply(graph_pass: GraphPass, step: StepGraph) -> str:
    if _is_built_in(graph_pass):
        return graph_pass.run(step) or ""
    try:
        effect = graph_pass.run(step) or ""
        verifier.complete(step)
    except HyperlaunchError:
        raise
    except Exception as error:
        raise HyperlaunchError(
            f"The pass {graph_pass.name} failed at {raised_at(error)}: {error!r}"
        ) from error
    return str(effect)


def _load(extra: ExtraPass, search_path: Sequence[str | Path]) -> GraphPass:
    found = extra.given or import_target("passes.extra._target_", extra.target, search_path)
    if isinstance(found, GraphPass) and isinstance(getattr(found, "name", None), str):
        return found
    is_pass = isinstance(found, type) and issubclass(found, GraphPass) and not inspect.isabstract(found)
    if not is_pass or not isinstance(getattr(found, "name", None), str):
        raise InputError(
            f"passes.extra names {extra.target}, which is no pass. Derive it from hyperlaunch.GraphPass, and "
            "give it a `name` and a `run`."
        )
    try:
        return found()
    except TypeError as error:
        raise InputError(f"passes.extra builds {extra.target} without arguments: {error}.") from error


def _dump(step: StepGraph, folder: Path | None, name: str) -> None:
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        parts = [
            f"## virtual stage {virtual_stage}\n{describe(graph)}"
            for virtual_stage, graph in enumerate(step.graphs)
        ]
        parts += [f"## {region}\n{describe(region.graph)}" for region in regions_of(step.graphs)]
        (folder / f"{name}.txt").write_text("\n".join(parts), encoding="utf-8")
