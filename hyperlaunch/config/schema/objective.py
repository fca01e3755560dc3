"""The keys that say what training minimizes."""

from dataclasses import dataclass
from typing import Any

from hyperlaunch.config.schema.keys import OnResume, Section, key, keys_of
from hyperlaunch.errors import InputError

_KEYS_OF_KIND = {
    "next_token": ("z_loss", "label_smoothing"),
    "dpo": ("loss", "beta", "margin", "cross_entropy_weight"),
    "distill": ("teacher", "teacher_revision", "temperature", "divergence", "cross_entropy_weight"),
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
        0.0, "next_token: the share of each label that is spread over the vocabulary.", minimum=0, maximum=1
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

    @property
    def has_reference(self) -> bool:
        """Whether answers are compared with what the starting model gives them."""
        return self.kind == "dpo" and self.loss in ("sigmoid", "ipo")

    def check(self) -> None:
        for name, value in (("_target_", self.target), ("teacher", self.teacher)):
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
