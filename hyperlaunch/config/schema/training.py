"""The keys of the training loop and of what happens between its steps."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from hyperlaunch.config.schema.keys import OnResume, Section, key
from hyperlaunch.config.values import SwitchOrAuto, shown
from hyperlaunch.errors import InputError

_OTHER_KIND = "Remove it, or choose another kind"
NORMS_AND_BIASES = "norms_and_biases"
BUILT_IN_SCHEDULE_KEYS = ("kind", "warmup_steps", "warmup_ratio", "decay_steps", "min_ratio")


@dataclass(frozen=True)
class CallbackConfig(Section):
    prefix = "train.callbacks"
    target: str = key("", "The Callback class, as module.Class.", name="_target_")
    args: dict[str, Any] = key({}, "Its keyword arguments.")

    def check(self) -> None:
        if not self.target:
            raise InputError("Each entry of train.callbacks needs a class: {_target_: my_file.MyCallback}.")

    @classmethod
    def from_plain(cls, given: Any) -> Self:
        return super().from_plain({"_target_": given} if isinstance(given, str) else given)


@dataclass(frozen=True)
class TrainConfig(Section):
    prefix = "train"
    steps: int | None = key(
        100,
        "The step to stop at. A resume may raise or lower it. null: train.epochs decides.",
        minimum=0,
        on_resume=OnResume.REPORT,
    )
    epochs: float | None = key(
        None,
        "Passes over the data, such as 3 or 0.5. It replaces the default and an inherited train.steps. "
        "With both set, the run ends at whichever comes first.",
        above=0,
        maximum=10**6,
        on_resume=OnResume.REPORT,
    )
    seq_len: int = key(256, "Tokens in a sequence.", minimum=1, maximum=2**24, on_resume=OnResume.REFUSE)
    global_batch_size: int = key(
        8, "Sequences in a step, over all ranks.", minimum=1, on_resume=OnResume.REFUSE
    )
    micro_batch_size: int = key(1, "Sequences that a rank works on at one time.", minimum=1)
    max_grad_norm: float | None = key(
        1.0, "Clip the gradient to this norm. null: no clipping.", above=0, on_resume=OnResume.REPORT
    )
    check_memory: bool = key(True, "Refuse to start a run that is estimated not to fit in memory.")
    callbacks: tuple[CallbackConfig, ...] = key(
        (),
        "Your own callbacks, each as module.Class or {_target_: module.Class, args: {NAME: VALUE}}.",
        on_resume=OnResume.REPORT,
    )
    ema_decay: float | None = key(
        None,
        "Keep a moving average of the weights with this decay, such as 0.999, and evaluate and export that. "
        "null: none.",
        above=0,
        on_resume=OnResume.REFUSE,
    )

    def check(self) -> None:
        if self.ema_decay is not None and self.ema_decay >= 1:
            raise InputError(f"train.ema_decay={self.ema_decay:g} would never move. Use less than 1.")
        if self.steps is None and self.epochs is None:
            raise InputError("train.steps and train.epochs are both null, so the run has no end. Set one.")


@dataclass(frozen=True)
class ParameterGroup(Section):
    prefix = "optimizer.groups"
    short_forms: ClassVar[dict[str, Any]] = {"no_decay": {"match": NORMS_AND_BIASES, "weight_decay": 0}}
    match: tuple[str, ...] = key((), f"Patterns of names, as in model.freeze, or {NORMS_AND_BIASES}.")
    lr: float | None = key(None, "Their peak learning rate. It follows the same schedule.", minimum=0)
    weight_decay: float | None = key(None, "Their weight decay.", minimum=0)

    def check(self) -> None:
        if not self.match or (self.lr is None and self.weight_decay is None):
            raise InputError(
                "Each entry of optimizer.groups needs patterns, and a rate or a weight decay: "
                "{match: [embed_tokens], lr: 1e-5}."
            )

    @classmethod
    def from_plain(cls, given: Any) -> Self:
        if isinstance(given, str) and given not in cls.short_forms:
            raise InputError(
                f"optimizer.groups cannot hold {shown(given)}. Use no_decay, or a group such as "
                "{match: [embed_tokens], lr: 1e-5}."
            )
        return super().from_plain(cls.short_forms[given] if isinstance(given, str) else given)


@dataclass(frozen=True)
class OptimizerConfig(Section):
    prefix = "optimizer"
    on_resume = OnResume.REPORT
    kind: str = key(
        "adamw",
        "The update rule. muon is for the blocks' matrices, with AdamW for the rest.",
        choices=("adamw", "sgd", "muon"),
        on_resume=OnResume.REFUSE,
    )
    target: str | None = key(
        None,
        "Your own torch optimizer, as module.Class. It must treat each element alone.",
        name="_target_",
        on_resume=OnResume.REFUSE,
    )
    args: dict[str, Any] = key({}, "Keyword arguments for optimizer._target_, beside lr and weight_decay.")
    state_dtype: str = key(
        "fp32", "How the moments are stored between steps.", choices=("fp32", "bf16", "int8")
    )
    lr: float = key(
        3e-4,
        "The peak learning rate. For a trained model on its own answers, the default is 1e-6, "
        "or 1e-5 with LoRA.",
        minimum=0,
    )
    betas: tuple[float, ...] = key((0.9, 0.95), "The decay of AdamW's two moments.")
    eps: float = key(1e-8, "Added to AdamW's denominator.", above=0)
    weight_decay: float = key(0.0, "For all trainable parameters, unless a group sets another.", minimum=0)
    momentum: float = key(0.0, "SGD's momentum, or Muon's, for which 0 stands for 0.95.", minimum=0)
    groups: tuple[ParameterGroup, ...] = key(
        (),
        "Parameters with their own rate or decay, each as {match: [PATTERN], lr: RATE, weight_decay: DECAY}. "
        "The entry no_decay turns decay off for norms and biases.",
    )

    @property
    def num_moments(self) -> int:
        """The tensors that a built-in optimizer keeps for most weights."""
        return 2 if self.kind == "adamw" else int(self.kind == "muon" or self.momentum > 0)

    @property
    def muon_momentum(self) -> float:
        return self.momentum or 0.95

    def check(self) -> None:
        if self.lr == 0 and any(group.lr for group in self.groups):
            raise InputError(
                "optimizer.lr=0 leaves no schedule for the rates in optimizer.groups to follow. Use a rate "
                "above 0, and put what should not train in model.freeze."
            )
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(
                f"optimizer.betas={list(self.betas)} needs two numbers from 0 to below 1, such as [0.9,0.95]."
            )
        if self.target is not None:
            self._check_own()
            return
        self.refuse_unused(["args"], "optimizer._target_=null")
        unused = {"adamw": ("momentum",), "sgd": ("betas", "eps"), "muon": ()}[self.kind]
        self.refuse_unused(unused, f"optimizer.kind={self.kind}", _OTHER_KIND)
        if not self.num_moments:
            self.refuse_unused(["state_dtype"], "SGD without momentum, which has no state")
        if self.kind == "muon" and self.momentum >= 1:
            raise InputError(f"optimizer.momentum={self.momentum:g} is too large for Muon. Use less than 1.")

    def _check_own(self) -> None:
        unused = ("kind", "betas", "eps", "momentum", "state_dtype")
        self.refuse_unused(unused, "optimizer._target_", "Remove it. Your optimizer gets optimizer.args")
        for name in {"lr", "weight_decay"} & self.args.keys():
            raise InputError(f"optimizer.args.{name} would bypass optimizer.groups. Use optimizer.{name}.")


@dataclass(frozen=True)
class LrScheduleConfig(Section):
    prefix = "lr_schedule"
    on_resume = OnResume.REPORT
    kind: str = key(
        "constant",
        "The shape after warm-up. wsd holds the peak, then falls in a line.",
        choices=("constant", "linear", "cosine", "wsd"),
    )
    target: str | None = key(
        None,
        "Your own schedule, as module.name: a function of step and num_steps that gives a share of "
        "optimizer.lr, or a torch scheduler.",
        name="_target_",
    )
    args: dict[str, Any] = key({}, "Further keyword arguments for lr_schedule._target_.")
    warmup_steps: int = key(0, "Steps over which the rate rises to optimizer.lr.", minimum=0)
    warmup_ratio: float | None = key(
        None, "The warm-up as a share of all steps, in place of warmup_steps.", minimum=0, maximum=1
    )
    total_steps: int | None = key(
        None, "The step at which the schedule ends. null: the run's last, wherever that moves.", minimum=1
    )
    decay_steps: int | None = key(None, "The length of wsd's decay. null: the last fifth.", minimum=1)
    min_ratio: float = key(0.1, "The share of optimizer.lr at which the decay ends.", minimum=0)

    def check(self) -> None:
        if self.target is not None:
            fix = "Remove it. Your schedule reads lr_schedule.args"
            self.refuse_unused(BUILT_IN_SCHEDULE_KEYS, "lr_schedule._target_", fix)
            return
        self.refuse_unused(["args"], "lr_schedule._target_=null")
        if self.min_ratio > 1:
            raise InputError(f"lr_schedule.min_ratio={self.min_ratio} is too large. Use 1 or less.")
        if self.warmup_ratio and self.warmup_steps:
            raise InputError(
                "lr_schedule.warmup_ratio and lr_schedule.warmup_steps both set the warm-up. Remove one."
            )
        if self.kind != "wsd":
            self.refuse_unused(("decay_steps",), f"lr_schedule.kind={self.kind}", _OTHER_KIND)
        if self.kind == "constant":
            unused = ("min_ratio",) if self.warmup_ratio else ("total_steps", "min_ratio")
            self.refuse_unused(unused, "lr_schedule.kind=constant", _OTHER_KIND)


@dataclass(frozen=True)
class CheckpointConfig(Section):
    prefix = "checkpoint"
    every: int = key(500, "Steps between checkpoints. 0: none. The last step is always saved.", minimum=0)
    per_epoch: int = key(1, "With train.epochs, also save this many times in each epoch.", minimum=0)
    keep: int = key(
        3,
        "How many of the newest checkpoints stay, beside the last that gave a healthy step. 0: all.",
        minimum=0,
    )
    keep_best: bool = key(
        False,
        "Save the step with the lowest evaluation loss, and never remove it.",
        on_resume=OnResume.MENTION,
    )
    resume_from: int | None = key(
        None, "Go back to the checkpoint of this step, and set later ones aside. null: the newest.", minimum=0
    )
    background: bool = key(True, "Write while training goes on, from a copy in host memory.", name="async")
    init_from: str | None = key(
        None, "A run folder or checkpoint, or its URL, whose weights a new run starts from.", or_url=True
    )
    allow_changes: bool = key(
        False, "Resume although the model's settings, the data, the batch, the seed or the optimizer changed."
    )

    def saves_before_the_end(self, train: TrainConfig) -> bool:
        """Whether it may, as far as the config tells: the number of steps in an epoch is not known."""
        by_steps = self.every > 0 and (train.steps is None or self.every < train.steps)
        by_epochs = train.epochs is not None and train.epochs * self.per_epoch > 1
        return by_steps or by_epochs or self.keep_best


@dataclass(frozen=True)
class EvalConfig(Section):
    prefix = "eval"
    every: int = key(0, "Steps between evaluations. 0: none. The last step is always evaluated.", minimum=0)
    per_epoch: int = key(1, "With train.epochs, also evaluate this many times in each epoch.", minimum=0)
    patience: int | None = key(
        None,
        "Stop when this many evaluations in a row have not lowered the loss. null: never.",
        minimum=1,
        on_resume=OnResume.MENTION,
    )
    max_samples: int | None = key(None, "Evaluate on the first sequences only. null: all.", minimum=1)
    prompts: tuple[str, ...] = key(
        (), "Texts that the model answers at each evaluation, by the keys of generation. They need no data."
    )
    as_chat: SwitchOrAuto = key(
        "auto",
        "Each of eval.prompts is a user's message, and not a text to continue. auto: if the data has chats.",
    )

    def check(self) -> None:
        if not self.prompts:
            self.refuse_unused(["as_chat"], "eval.prompts=[]")
        if not all(self.prompts):
            raise InputError("eval.prompts has an empty text. Remove it.")


@dataclass(frozen=True)
class LogConfig(Section):
    prefix = "log"
    every: int | None = key(
        None,
        "Steps between printed lines. null: 10, or 1 in a run of up to 50 steps. "
        "metrics.jsonl has every step.",
        minimum=1,
    )
    answers_every: int = key(
        20,
        "Steps between the sampled answers that the terminal and the trackers show. They also show those of "
        "the first and the last step, and of each evaluation. 0: none.",
        minimum=0,
    )
    tensorboard: bool = key(False, "Also write metrics to RUN_DIR/tensorboard.")
    wandb_project: str | None = key(None, "Also send metrics to this Weights & Biases project.")
    mlflow_experiment: str | None = key(
        None, "Also send metrics to this MLflow experiment, in the store that MLFLOW_TRACKING_URI names."
    )


@dataclass(frozen=True)
class ProfileConfig(Section):
    prefix = "profile"
    steps: tuple[int, ...] = key((), "Steps whose profiler trace each rank writes to RUN_DIR/traces.")

    def check(self) -> None:
        if any(step < 1 for step in self.steps):
            raise InputError(f"profile.steps={list(self.steps)} counts from 1. Use steps such as [5,6].")

    def check_within(self, last_step: int) -> None:
        if (latest := max(self.steps, default=0)) > last_step:
            raise InputError(
                f"profile.steps has {latest}, and the run ends at step {last_step}. Use an earlier step."
            )
