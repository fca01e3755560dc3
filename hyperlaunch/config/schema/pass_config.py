"""The keys that decide how a step is sharded, scheduled and compiled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from hyperlaunch.config.collectives import KINDS
from hyperlaunch.config.schema.keys import OnResume, Section, key, keys_of, plain
from hyperlaunch.config.values import SwitchOrAuto, shown
from hyperlaunch.errors import InputError, did_you_mean

SHARDING_STYLES = ("column", "row", "vocabulary")
COLLECTIVE_KINDS = (*(each.kind for each in KINDS), "send", "recv")
AXES = ("pp", "replica", "fsdp", "ep", "cp", "tp")
OPTIONAL_PASSES = (
    "chunk_loss",
    "fuse_projections",
    "fuse_adapters",
    "dce",
    "canonicalize",
    "host_embedding",
    "widen_products",
    "cheap_recompute",
    "simplify_collectives",
    "fuse_accumulation",
    "bucketing",
    "overlap",
    "ring_matmuls",
    "regional_inductor",
    "audit",
)


@dataclass(frozen=True)
class FsdpConfig(Section):
    prefix = "fsdp"
    enabled: bool = key(True, "Shard weights, gradients and optimizer state. Off is plain data parallel.")
    reshard_after_forward: SwitchOrAuto = key(
        False,
        "Free gathered weights after forward and gather them again in backward. "
        "auto: only for as many blocks as the memory requires.",
    )
    replicas: int = key(1, "Copies of the sharded model. Above 1 is hybrid sharding.", minimum=1)
    reduce_once: bool | None = key(
        None,
        "Keep whole gradients between micro-batches and reduce them once a step. "
        "null: yes, unless reshard_after_forward is true or auto.",
    )
    reduce_dtype: str = key(
        "fp32",
        "The type in which ranks sum their gradients. bf16 sends half the bytes, and rounds.",
        choices=("fp32", "bf16"),
    )
    symmetric_memory: bool = key(
        False, "Gather weights into NCCL's symmetric memory, with the copy engines. GPUs with NVSwitch only."
    )

    @property
    def reduces_once(self) -> bool:
        return not self.reshard_after_forward if self.reduce_once is None else self.reduce_once

    def check(self) -> None:
        if self.enabled:
            return
        if self.replicas > 1:
            raise InputError(
                f"fsdp.replicas={self.replicas} needs fsdp.enabled=true: without sharding, "
                "every rank is a replica. Use fsdp.replicas=1."
            )
        self.refuse_unused(["symmetric_memory"], "fsdp.enabled=false")
        if self.reduce_once is False:
            raise InputError("fsdp.reduce_once=false saves memory only with fsdp.enabled=true. Use null.")


@dataclass(frozen=True)
class PipelineConfig(Section):
    prefix = "pp"
    stages: int = key(1, "Ranks that the layers are spread over.", minimum=1)
    schedule: str = key(
        "1f1b", "The order of micro-batches.", choices=("gpipe", "1f1b", "interleaved", "zero_bubble")
    )
    chunks: int = key(
        1, "Virtual stages (runs of blocks) on each stage; 2 or more for interleaved.", minimum=1
    )
    cuts: tuple[str, ...] = key(
        (), "Blocks that begin a new virtual stage, such as [model.layers.9]. Empty: balance by counted cost."
    )

    @property
    def num_virtual_stages(self) -> int:
        return self.stages * self.chunks

    def check(self) -> None:
        if self.chunks > 1 and (self.schedule != "interleaved" or self.stages == 1):
            raise InputError(
                f"pp.chunks={self.chunks} needs pp.schedule=interleaved and pp.stages of 2 or more. "
                "Set those, or use pp.chunks=1."
            )
        if self.schedule == "interleaved" and self.stages > 1 and self.chunks == 1:
            raise InputError("pp.schedule=interleaved needs several chunks on a stage. Use pp.chunks=2.")
        if self.cuts and len(self.cuts) != self.num_virtual_stages - 1:
            raise InputError(
                f"pp.cuts names {len(self.cuts)} blocks, but pp.stages={self.stages} with "
                f"pp.chunks={self.chunks} needs {self.num_virtual_stages - 1}. Name that many, or none."
            )


@dataclass(frozen=True)
class TensorParallelConfig(Section):
    prefix = "tp"
    size: int = key(1, "Ranks that share each matrix.", minimum=1)
    plan: dict[str, str] = key(
        {},
        "Module patterns and their sharding: column, row or vocabulary. Empty: the model's own plan, or else "
        "one that is inferred.",
    )
    rings: bool | None = key(
        None,
        "Cut a gather and its matmul, or a matmul and its reduction, into parts that overlap. "
        "null: on GPUs, where the estimate says that it pays.",
    )

    def check(self) -> None:
        for pattern, style in self.plan.items():
            if style not in SHARDING_STYLES:
                raise InputError(
                    f"tp.plan gives {pattern} the sharding {style}. Use one of {', '.join(SHARDING_STYLES)}."
                )


@dataclass(frozen=True)
class ContextParallelConfig(Section):
    prefix = "cp"
    size: int = key(1, "Ranks that share each sequence.", minimum=1)
    mode: str = key(
        "auto",
        "How attention reaches other ranks' keys. all_gather fetches them all; all_to_all trades the "
        "sequence for heads; ring passes them round, in memory that does not grow with the sequence; auto "
        "picks by cost.",
        choices=("auto", "all_gather", "all_to_all", "ring"),
    )


@dataclass(frozen=True)
class ExpertParallelConfig(Section):
    prefix = "ep"

    size: int = key(1, "Data ranks that share out each layer's experts.", minimum=1)
    mode: str = key(
        "auto",
        "How tokens reach their experts. all_gather sends them to every rank, and the host never waits; "
        "all_to_all sends each only where it is needed; auto picks by cost.",
        choices=("auto", "all_gather", "all_to_all"),
    )


@dataclass(frozen=True)
class MoeConfig(Section):
    prefix = "moe"
    on_resume = OnResume.REPORT

    aux_loss_weight: float | None = key(
        None,
        "The weight of the loss that evens out the experts' loads in each sequence. null: the "
        "router_aux_loss_coef of a model whose config sets output_router_logits, and else 0.",
        minimum=0,
    )
    z_loss_weight: float = key(
        0.0, "The weight of the squared log-sum-exp of the router's logits.", minimum=0
    )
    bias_rate: float = key(
        0.0, "How far each step moves a sigmoid router's bias against each expert's load.", minimum=0
    )

    @property
    def has_terms(self) -> bool:
        return bool(self.aux_loss_weight or self.z_loss_weight)

    def refuse_without_experts(self) -> None:
        used = [name for name in keys_of(type(self)) if getattr(self, name)]
        self.refuse_unused(used, "a model that has no routed experts")


@dataclass(frozen=True)
class OverlapConfig(Section):
    prefix = "overlap"
    enabled: bool = key(True, "Launch collectives early and wait for them late.")
    prefetch_mb: float = key(2048.0, "Most MiB that overlap may hold early or late at one time.", minimum=0)


@dataclass(frozen=True)
class BucketingConfig(Section):
    prefix = "bucketing"
    enabled: bool = key(True, "Merge small collectives.")
    size_mb: float | None = key(
        None, "Most MiB in a bucket. null: whole blocks, merged until latency stops mattering.", above=0
    )


@dataclass(frozen=True)
class InductorConfig(Section):
    prefix = "inductor"
    mode: str = key(
        "auto",
        "regional compiles each distinct block once; full compiles all that lies between two "
        "collectives as one region; none runs eagerly; auto is regional, except in a short job on CPUs.",
        choices=("auto", "regional", "full", "none"),
    )
    cuda_graphs: bool = key(False, "Replay forward and backward as one CUDA graph. GPUs only.")


@dataclass(frozen=True)
class RecomputeConfig(Section):
    prefix = "recompute"
    policy: str = key(
        "none",
        "selective keeps only matmul and attention results for backward; full keeps only each block's input; "
        "auto chooses for each block what to recompute, for the shortest step that fits.",
        choices=("none", "selective", "full", "auto"),
    )
    budget_mb: float | None = key(
        None,
        "Most MiB that a rank may keep for backward. The cheapest values are recomputed until they fit.",
        above=0,
    )
    slice_tokens: int | None = key(
        None,
        "Most tokens that a block's MLP takes at one time. Backward computes each slice again.",
        minimum=16,
    )


@dataclass(frozen=True)
class OffloadConfig(Section):
    prefix = "offload"

    optimizer: bool = key(False, "Keep the optimizer's state in the host's memory.")
    activations: bool = key(False, "Keep what backward needs of each block in the host's memory.")
    weights: bool = key(False, "Keep the weights in the host's memory, and fetch each block's for each use.")

    @property
    def is_on(self) -> bool:
        return self.optimizer or self.activations or self.weights


@dataclass(frozen=True)
class LossConfig(Section):
    prefix = "loss"
    chunk_mb: float | None = key(
        None, "Most MiB of logits at one time, counted in fp32. null: 64 on CPUs, 1024 on GPUs.", above=0
    )


@dataclass(frozen=True)
class AuditConfig(Section):
    prefix = "audit"
    allow: dict[str, tuple[str, ...]] = key(
        {}, "The kinds of collective that an axis may carry, such as {cp: [permute]}. Other axes are free."
    )

    def check(self) -> None:
        for axis, kinds in self.allow.items():
            if axis not in AXES:
                raise InputError(f"audit.allow names the axis {axis}. Use one of {', '.join(AXES)}.")
            for kind in kinds:
                if kind not in COLLECTIVE_KINDS:
                    raise InputError(
                        f"audit.allow.{axis} names {kind}. Use any of {', '.join(COLLECTIVE_KINDS)}."
                    )


def _is_pass(given: Any) -> bool:
    return callable(getattr(given, "run", None))


@dataclass(frozen=True)
class ExtraPass(Section):
    prefix = "passes.extra"
    target: str = key("", "The GraphPass class, as module.Class.", name="_target_")
    after: str = key("", "The pass that it follows.")
    given: ClassVar[Any] = None  # the pass or its class, where Python code gave that in place of a name

    @classmethod
    def from_plain(cls, given: Any) -> Self:
        """Python code may give a pass itself: as `_target_`, or alone if it has an attribute `after`."""
        if _is_pass(given):
            given = {"_target_": given, "after": getattr(given, "after", "")}
        if not isinstance(given, Mapping) or not _is_pass(given.get("_target_")):
            return super().from_plain(given)
        graph_pass = given["_target_"]
        kind = graph_pass if isinstance(graph_pass, type) else type(graph_pass)
        extra = super().from_plain({**given, "_target_": f"{kind.__module__}.{kind.__qualname__}"})
        object.__setattr__(extra, "given", graph_pass)
        return extra

    def check(self) -> None:
        if not self.target or not self.after:
            raise InputError(
                "Each entry of passes.extra needs a class and a place: "
                "{_target_: my_file.MyPass, after: canonicalize}."
            )


@dataclass(frozen=True)
class PassesConfig(Section):
    prefix = "passes"
    extra: tuple[ExtraPass, ...] = key((), "Your own passes, each as {_target_: module.Class, after: PASS}.")
    disable: tuple[str, ...] = key((), f"Passes to leave out: {', '.join(OPTIONAL_PASSES)}.")
    dump: bool = key(False, "Write the graph after each pass to RUN_DIR/graphs.")

    def check(self) -> None:
        for name in self.disable:
            if name not in OPTIONAL_PASSES:
                raise InputError(
                    f"passes.disable names {name}, which is not an optional pass."
                    f"{did_you_mean(name, OPTIONAL_PASSES)} Those are: {', '.join(OPTIONAL_PASSES)}."
                )


@dataclass(frozen=True)
class PassConfig(Section):
    """Everything that the passes read. In a recipe these sections stand at the top level."""

    engine: str = key(
        "auto",
        "graph captures the step. eager runs the model as it is, with data parallelism only. auto: graph, "
        "unless the model cannot be captured.",
        choices=("auto", "graph", "eager"),
        on_resume=OnResume.REPORT,
    )
    precision: str = key(
        "auto",
        "The type of compute. Master weights are fp32. auto: bf16 on GPUs that have it, fp16 on other GPUs, "
        "and fp32 on CPUs. fp16 scales the loss. fp8: bf16, with the blocks' large matmuls in Float8.",
        choices=("auto", "fp32", "bf16", "fp16", "fp8"),
        on_resume=OnResume.REPORT,
    )
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    pp: PipelineConfig = field(default_factory=PipelineConfig)
    tp: TensorParallelConfig = field(default_factory=TensorParallelConfig)
    cp: ContextParallelConfig = field(default_factory=ContextParallelConfig)
    ep: ExpertParallelConfig = field(default_factory=ExpertParallelConfig)
    moe: MoeConfig = field(default_factory=MoeConfig)
    overlap: OverlapConfig = field(default_factory=OverlapConfig)
    bucketing: BucketingConfig = field(default_factory=BucketingConfig)
    inductor: InductorConfig = field(default_factory=InductorConfig)
    recompute: RecomputeConfig = field(default_factory=RecomputeConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    audit: AuditConfig = field(default_factory=AuditConfig)
    passes: PassesConfig = field(default_factory=PassesConfig)

    @property
    def has_regions(self) -> bool:
        return self.inductor.mode != "none" and "regional_inductor" not in self.passes.disable

    @property
    def reshards(self) -> bool:
        """Whether a block's weights may leave the device after each use."""
        return bool(self.fsdp.reshard_after_forward) or self.offload.weights

    @property
    def reshards_by_memory(self) -> bool:
        return self.fsdp.reshard_after_forward == "auto" and not self.offload.weights

    @property
    def chosen_by_memory(self) -> list[str]:
        """The settings under which a plan decides what a rank keeps for backward."""
        is_auto = {
            "recompute.policy=auto": self.recompute.policy == "auto",
            "fsdp.reshard_after_forward=auto": self.reshards_by_memory,
        }
        return [setting for setting, is_set in is_auto.items() if is_set]

    @property
    def min_world_size(self) -> int:
        """The ranks that the axes of a fixed size take. A world is a multiple of it."""
        return self.pp.stages * self.fsdp.replicas * self.ep.size * self.cp.size * self.tp.size

    @property
    def needing_a_graph(self) -> list[str]:
        """The settings that only passes can honour, as overrides."""
        of_passes: list[Section] = [self.pp, self.tp, self.cp, self.ep, self.offload]
        of_passes += [self.overlap, self.bucketing, self.loss, self.audit]
        keys = [(section, each) for section in of_passes for each in keys_of(type(section)).values()]
        values = {each.name: getattr(section, each.attribute) for section, each in keys}
        changed = {each.name: values[each.name] for _, each in keys if values[each.name] != each.default}
        others = {
            "precision": self.precision == "fp8" and "fp8",
            "fsdp.symmetric_memory": self.fsdp.symmetric_memory,
            "inductor.mode": self.inductor.mode == "full" and "full",
            "inductor.cuda_graphs": self.inductor.cuda_graphs,
            "recompute.budget_mb": self.recompute.budget_mb,
            "recompute.slice_tokens": self.recompute.slice_tokens,
            "passes.extra": [extra.target for extra in self.passes.extra],
            "passes.dump": self.passes.dump,
        }
        changed |= {name: value for name, value in others.items() if value}
        return [f"{name}={shown(plain(value))}" for name, value in changed.items()]

    def check(self) -> None:
        if self.engine == "eager" and (settings := self.needing_a_graph):
            raise InputError(
                f"{settings[0]} needs a captured step, and engine=eager captures none. Remove one of them."
            )
        if self.inductor.cuda_graphs and self.fsdp.symmetric_memory:
            raise InputError(
                "inductor.cuda_graphs=true keeps a step's tensors in a pool of its own, so they cannot lie "
                "in that of fsdp.symmetric_memory=true. Use one or the other."
            )
        if self.inductor.cuda_graphs and self.pp.stages > 1:
            raise InputError(
                f"inductor.cuda_graphs=true cannot replay the open sends of pp.stages={self.pp.stages}. "
                "Use one or the other."
            )
