"""The keys that say what training minimizes."""

from dataclasses import dataclass
from typing import Any

from hyperlaunch.config.schema.keys import OnResume, Section, key, keys_of
from hyperlaunch.errors import InputError

_OF_ENVIRONMENT = ("environment", "environment_args", "max_turns", "reward_timeout_s")
_OF_SAMPLING = ("prompts_per_step", "group_size", *_OF_ENVIRONMENT)
_OF_REWARDS = ("rewards", "reward_weights", "reward_args", "reward_model", "reward_model_revision")
_OF_UPDATES = ("updates_per_step", "clip_low", "clip_high")
_OF_POLICY_LOSS = ("scale_rewards", "normalize", "cut_off", "overlong_tokens", "kl_weight", *_OF_UPDATES)
REWARD = ("reward",)  # what a reward model's one output is called
_KEYS_OF_KIND = {
    "next_token": ("z_loss", "label_smoothing"),
    "dpo": ("loss", "beta", "margin", "cross_entropy_weight"),
    "grpo": (*_OF_SAMPLING, *_OF_REWARDS, *_OF_POLICY_LOSS),
    "distill": (
        *("teacher", "teacher_revision", "temperature", "divergence", "cross_entropy_weight"),
        *("on_policy", *_OF_SAMPLING),
    ),
    "reward": ("center_weight",),
    "classify": ("labels", "label_smoothing"),
}


@dataclass(frozen=True)
class ObjectiveConfig(Section):
    prefix = "objective"
    on_resume = OnResume.REPORT
    kind: str = key(
        "next_token", "The built-in objective.", choices=tuple(_KEYS_OF_KIND), on_resume=OnResume.REFUSE
    )
    target: str | None = key(
        None,
        "Your own objective, as module.name: a function of the model and a batch, or a Task.",
        name="_target_",
        on_resume=OnResume.REFUSE,
    )
    args: dict[str, Any] = key({}, "Further keyword arguments for objective._target_.")
    aux_losses: dict[str, float | None] = key(
        {},
        "Losses that the model returns, by name or by place in its tuple, each with its weight. "
        "null leaves one out.",
    )
    z_loss: float = key(0.0, "next_token: the weight of the logits' squared log-sum-exp.", minimum=0)
    label_smoothing: float = key(
        0.0, "next_token, classify: the share of each label that is spread over all.", minimum=0, maximum=1
    )
    loss: str = key(
        "sigmoid",
        "dpo: the loss of a pair.",
        choices=("sigmoid", "ipo", "simpo", "orpo"),
        on_resume=OnResume.REFUSE,
    )
    beta: float = key(0.1, "dpo: the scale of the rewards. For orpo, the weight of the odds ratio.", above=0)
    margin: float = key(0.5, "dpo with simpo: the lead that the chosen answer's reward should have.")
    cross_entropy_weight: float | None = key(
        None,
        "dpo: the weight of cross entropy on the chosen answer. distill: its share of the loss. "
        "null: 1 for orpo, and else 0.",
        minimum=0,
    )
    teacher: str | None = key(
        None,
        "distill: the teacher, as a Hugging Face folder or hub id.",
        or_name=True,
        on_resume=OnResume.REFUSE,
    )
    teacher_revision: str | None = key(
        None, "distill: the teacher's branch, tag or commit. null: main.", on_resume=OnResume.REFUSE
    )
    temperature: float = key(1.0, "distill: both models' logits are divided by this.", above=0)
    divergence: str = key(
        "forward", "distill: forward is KL(teacher || student).", choices=("forward", "reverse")
    )
    on_policy: bool = key(
        False,
        "distill: the student answers the data's prompts itself, and learns on its own answers.",
        on_resume=OnResume.REFUSE,
    )
    prompts_per_step: int | None = key(
        None,
        "grpo, on_policy: the prompts of a step. It replaces train.global_batch_size. null: that many.",
        minimum=1,
        maximum=2**16,
        on_resume=OnResume.REFUSE,
    )
    group_size: int = key(8, "grpo, on_policy: the answers to each prompt.", minimum=1, maximum=1024)
    rewards: tuple[str, ...] = key((), "grpo: the reward functions, each as module.name.")
    reward_weights: tuple[float, ...] = key(
        (), "grpo: a weight for each function, and then one for reward_model. Empty: 1 for all."
    )
    reward_args: dict[str, Any] = key({}, "grpo: further keyword arguments, under each function's name.")
    reward_model: str | None = key(
        None, "grpo: a trained reward model as a further reward, as a folder or hub id.", or_name=True
    )
    reward_model_revision: str | None = key(None, "grpo: that model's branch, tag or commit. null: main.")
    reward_timeout_s: float = key(
        60.0,
        "grpo: the most seconds that one call of a reward or of the environment may take.",
        above=0,
        on_resume=OnResume.ACCEPT,
    )
    environment: str | None = key(None, "grpo: a class that answers between turns, as module.Class.")
    environment_args: dict[str, Any] = key({}, "grpo: keyword arguments for objective.environment.")
    max_turns: int = key(8, "grpo: the most turns of the model in a conversation with it.", minimum=1)
    scale_rewards: str = key(
        "group",
        "grpo: divide advantages by the standard deviation of their group, by that of the whole step, or by "
        "none, as Dr. GRPO does.",
        choices=("group", "step", "none"),
    )
    normalize: str = key(
        "step",
        "grpo: divide a token's loss by the tokens of the step (DAPO), by those of its answer and the number "
        "of answers (the first GRPO), or by generation.max_tokens and that number (Dr. GRPO).",
        choices=("step", "answer", "max_tokens"),
    )
    cut_off: str = key(
        "keep",
        "grpo: train on an answer that generation.max_tokens has cut off, or mask its tokens.",
        choices=("keep", "mask"),
    )
    overlong_tokens: int = key(
        0,
        "grpo: over this many last tokens of generation.max_tokens, a penalty rises to 1 (DAPO). 0: none.",
        minimum=0,
    )
    kl_weight: float = key(0.0, "grpo: the weight of the divergence from the starting model.", minimum=0)
    updates_per_step: int = key(1, "grpo: the updates that a step makes on its answers.", minimum=1)
    clip_low: float = key(
        0.2, "grpo: later updates of a step clip a token's ratio at 1 less this.", minimum=0, maximum=1
    )
    clip_high: float = key(0.2, "grpo: and at 1 plus this. DAPO uses 0.28.", minimum=0)
    labels: tuple[str, ...] = key(
        (),
        "classify: the names of the classes, in the order of their numbers. Empty: those of the data.",
        on_resume=OnResume.REFUSE,
    )
    center_weight: float = key(
        0.0, "reward: the weight of the squared sum of a pair's scores, which keeps them near 0.", minimum=0
    )

    @property
    def has_head(self) -> bool:
        """Whether the model scores whole texts, and so cannot generate any."""
        return self.kind in ("reward", "classify")

    @property
    def head_labels(self) -> tuple[str, ...]:
        """The names of the head's outputs. A plan that has not seen the data takes two classes."""
        return {"reward": REWARD, "classify": self.labels or ("0", "1")}.get(self.kind, ())

    @property
    def is_online(self) -> bool:
        """Whether the run trains on answers that it samples."""
        return self.kind == "grpo" or self.on_policy

    @property
    def has_reference(self) -> bool:
        """Whether answers are compared with what the starting model gives them."""
        return self.kind == "dpo" and self.loss in ("sigmoid", "ipo")

    def check(self) -> None:
        named = {"_target_": self.target, "teacher": self.teacher}
        named |= {"reward_model": self.reward_model, "environment": self.environment}
        for name, value in named.items():
            if value is not None and not value.strip():
                raise InputError(f"objective.{name} is empty. Name one, or use null.")
        others = [name for name in keys_of(type(self)) if name not in ("_target_", "args")]
        if self.target is not None:
            self.refuse_unused(others, "objective._target_", "Remove it. Your function reads objective.args")
            return
        self.refuse_unused(["args"], "objective._target_=null")
        for name in others:
            if kinds := [kind for kind, names in _KEYS_OF_KIND.items() if name in names]:
                unused = [] if self.kind in kinds else [name]
                self.refuse_unused(
                    unused, f"objective={self.kind}", f"Remove it, or use objective={kinds[0]}"
                )
        if self.kind == "dpo" and self.loss != "simpo":
            self.refuse_unused(["margin"], f"objective.loss={self.loss}")
        if self.kind == "distill" and self.teacher is None:
            raise InputError("objective.kind=distill needs objective.teacher. Name a folder or a hub id.")
        if self.kind == "distill" and (self.cross_entropy_weight or 0) >= 1:
            raise InputError(
                f"objective.cross_entropy_weight={self.cross_entropy_weight} leaves the teacher no share of "
                "the loss. Use less than 1."
            )
        self._check_sampling()
        self._check_head()

    def _check_head(self) -> None:
        if self.has_head:
            self.refuse_unused(["aux_losses"], f"objective={self.kind}")
        names = [name.strip() for name in self.labels]
        if len(names) == 1 or "" in names or len(set(names)) < len(names):
            raise InputError(
                "objective.labels needs two or more names, none of them empty or repeated. Name each class "
                "once, as in objective.labels=[negative,positive]."
            )

    def _check_sampling(self) -> None:
        if self.kind == "distill" and not self.on_policy:
            self.refuse_unused(_OF_SAMPLING, "objective.on_policy=false", "Remove it, or use true")
        if self.on_policy and self.cross_entropy_weight:
            raise InputError(
                "objective.cross_entropy_weight would teach the student its own answers with "
                "objective.on_policy=true. Remove it."
            )
        if self.environment is None:
            self.refuse_unused(("environment_args", "max_turns"), "objective.environment=null")
        if self.reward_model is None:
            self.refuse_unused(["reward_model_revision"], "objective.reward_model=null")
        if self.updates_per_step == 1:
            because = "objective.updates_per_step=1, where every ratio is 1"
            self.refuse_unused(("clip_low", "clip_high"), because, "Remove it, or make more updates")
        if self.kind == "grpo" and self.group_size == 1:
            raise InputError("objective.group_size=1 leaves an answer none to compare with. Use 2 or more.")
