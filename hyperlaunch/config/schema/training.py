"""The keys of the training loop and of its side jobs."""

from dataclasses import dataclass

from hyperlaunch.config.schema.keys import Section, key
from hyperlaunch.errors import InputError

_OTHER_KIND = "Remove it, or choose another kind"


@dataclass(frozen=True)
class TrainConfig(Section):
    prefix = "train"
    steps: int = key(100, "The step to stop at. A resume may raise or lower it.", minimum=0)
    seq_len: int = key(256, "Tokens in a sequence.", minimum=1, maximum=2**24)
    global_batch_size: int = key(8, "Sequences in a step, over all ranks.", minimum=1)
    micro_batch_size: int = key(1, "Sequences that a rank works on at one time.", minimum=1)
    max_grad_norm: float | None = key(1.0, "Clip the gradient to this norm. null: no clipping.", above=0)
    check_memory: bool = key(True, "Refuse to start a run that is estimated not to fit in memory.")


@dataclass(frozen=True)
class OptimizerConfig(Section):
    prefix = "optimizer"
    kind: str = key("adamw", "The update rule.", choices=("adamw", "sgd"))
    lr: float = key(3e-4, "The peak learning rate.", minimum=0)
    betas: tuple[float, ...] = key((0.9, 0.95), "The decay of AdamW's two moments.")
    eps: float = key(1e-8, "Added to AdamW's denominator.", above=0)
    weight_decay: float = key(0.0, "Applies to every trainable parameter.", minimum=0)
    momentum: float = key(0.0, "SGD's momentum.", minimum=0)

    def check(self) -> None:
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(
                f"optimizer.betas={list(self.betas)} needs two numbers from 0 to below 1, such as [0.9,0.95]."
            )
        unused = ("momentum",) if self.kind == "adamw" else ("betas", "eps")
        self.refuse_unused(unused, f"optimizer.kind={self.kind}", _OTHER_KIND)


@dataclass(frozen=True)
class LrScheduleConfig(Section):
    prefix = "lr_schedule"
    kind: str = key(
        "constant",
        "The shape after warm-up. wsd holds the peak, then falls in a line.",
        choices=("constant", "linear", "cosine", "wsd"),
    )
    warmup_steps: int = key(0, "Steps over which the rate rises to optimizer.lr.", minimum=0)
    total_steps: int | None = key(
        None, "The step at which the decay ends. null: train.steps, and it moves with that key.", minimum=1
    )
    decay_steps: int | None = key(None, "The length of wsd's decay. null: the last fifth.", minimum=1)
    min_ratio: float = key(0.1, "The share of optimizer.lr at which the decay ends.", minimum=0)

    def check(self) -> None:
        if self.min_ratio > 1:
            raise InputError(f"lr_schedule.min_ratio={self.min_ratio} is too large. Use 1 or less.")
        if self.kind != "wsd":
            self.refuse_unused(("decay_steps",), f"lr_schedule.kind={self.kind}", _OTHER_KIND)
        if self.kind == "constant":
            self.refuse_unused(("total_steps", "min_ratio"), "lr_schedule.kind=constant", _OTHER_KIND)


@dataclass(frozen=True)
class CheckpointConfig(Section):
    prefix = "checkpoint"
    every: int = key(
        500, "Steps between checkpoints. The last step is always saved. 0: only that.", minimum=0
    )
    keep: int = key(
        3,
        "How many of the newest checkpoints stay, beside the last that gave a healthy step. 0: all.",
        minimum=0,
    )
    resume_from: int | None = key(
        None, "Go back to the checkpoint of this step, and set later ones aside. null: the newest.", minimum=0
    )
    background: bool = key(True, "Write while training goes on, from a copy in host memory.", name="async")
    init_from: str | None = key(
        None, "A run folder or checkpoint whose weights a new run starts from.", path=True
    )
    allow_changes: bool = key(
        False, "Resume although the model's settings, the data, the batch, the seed or the optimizer changed."
    )


@dataclass(frozen=True)
class EvalConfig(Section):
    prefix = "eval"
    every: int = key(0, "Steps between evaluations on data.eval_path. 0: only at the last step.", minimum=0)
    max_samples: int | None = key(None, "Evaluate on the first sequences only. null: all.", minimum=1)


@dataclass(frozen=True)
class LogConfig(Section):
    prefix = "log"
    every: int = key(10, "Steps between printed lines. metrics.jsonl has every step.", minimum=1)
    tensorboard: bool = key(False, "Also write metrics to RUN_DIR/tensorboard.")
    wandb_project: str | None = key(None, "Also send metrics to this Weights & Biases project.")


@dataclass(frozen=True)
class ProfileConfig(Section):
    prefix = "profile"
    steps: tuple[int, ...] = key((), "Steps whose profiler trace each rank writes to RUN_DIR/traces.")

    def check(self) -> None:
        if any(step < 1 for step in self.steps):
            raise InputError(f"profile.steps={list(self.steps)} counts from 1. Use steps such as [5,6].")
