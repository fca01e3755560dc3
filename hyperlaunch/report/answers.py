"""A few of a model's answers, for the terminal, the trackers and `compare`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from hyperlaunch.config.yaml_file import short_path
from hyperlaunch.data.printable import printable
from hyperlaunch.machine.urls import Place, Url
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.rollouts.store import RolloutStore, StoredRollouts
from hyperlaunch.run_folder.disk import ANSWERS_FILE, read_rows

_NUM_PROMPTS = 4  # of a step
_CHARS_IN_A_LINE = 200


class ShownAnswer(NamedTuple):
    prompt: str
    completion: str
    is_cut_off: bool = False
    reward: float | None = None

    @property
    def remark(self) -> str:
        remarks = [] if self.reward is None else [f"reward {self.reward:.4g}"]
        return ", ".join([*remarks, "cut off"] if self.is_cut_off else remarks)


@dataclass(frozen=True)
class Answers:
    title: str
    step: int
    rows: Sequence[ShownAnswer]

    def by_prompt(self) -> list[tuple[str, list[ShownAnswer]]]:
        return [(prompt, list(own)) for prompt, own in groupby(self.rows, attrgetter("prompt"))]

    def lines(self, encoding: str, num_prompts: int | None = None) -> Iterator[str]:
        """One line for each prompt and answer, so that no text can pass for a line of the log."""
        for prompt, answers in self.by_prompt()[:num_prompts]:
            yield f"  prompt: {_in_a_line(prompt, encoding)}"
            for each in answers:
                remark = f" ({each.remark})" if each.remark else ""
                yield f"  answer{remark}: {_in_a_line(each.completion, encoding)}"

    def table(self) -> list[dict[str, Any]]:
        """For the trackers."""
        rows = [each._asdict() for each in self.rows]
        unused = () if any(each.reward is not None for each in self.rows) else ("reward",)
        return [{name: value for name, value in row.items() if name not in unused} for row in rows]


def shortened(text: str, most: int) -> str:
    """A prompt's question and an answer's result stand at the end, so it is the middle that is left out."""
    return text if len(text) <= most else f"{text[: most // 3]} [...] {text[-2 * most // 3 :]}"


def _in_a_line(text: str, encoding: str) -> str:
    return printable(shortened(text, _CHARS_IN_A_LINE), encoding).replace("\n", "\\n")


def of_rollouts(step: int, rollouts: Sequence[Rollout], held_out: bool = False) -> Answers:
    """The best and the worst answer of a few groups. Those whose rewards differ come first."""
    picks = []
    for _, group in groupby(rollouts, attrgetter("group")):
        own = list(group)
        scored = [each for each in own if each.reward is not None] or own
        best, worst = (pick(scored, key=lambda each: each.reward or 0) for pick in (max, min))
        picks.append([best] if best is worst else [best, worst])
    picks.sort(key=len, reverse=True)
    rows = [
        ShownAnswer(each.prompt, each.completion, each.is_cut_off, each.reward if each.rewards else None)
        for pick in picks[:_NUM_PROMPTS]
        for each in pick
    ]
    return Answers("Held-out answers" if held_out else "Sampled answers", step, rows)


def of_eval_prompts(step: int, rows: Sequence[dict[str, Any]]) -> Answers:
    """From rows of `answers.jsonl`."""
    shown = [ShownAnswer(str(x["prompt"]), str(x["completion"]), bool(x.get("is_cut_off"))) for x in rows]
    return Answers("Answers to eval.prompts", step, shown)


def read_answers(folder: Place, last_step: int, problems: list[str]) -> list[list[Answers]]:
    """Of each kind that the run has, the first and the latest."""
    store = StoredRollouts(folder) if isinstance(folder, Url) else RolloutStore(folder)
    kinds = [_read_eval_prompts(folder / ANSWERS_FILE)]
    for held_out in (True, False):
        steps = [step for step in store.steps(held_out) if step <= last_step]
        kinds.append([])
        for step in sorted({*steps[:1], *steps[-1:]}):
            if rollouts := store.read(step, held_out):
                kinds[-1].append(of_rollouts(step, rollouts, held_out))
            else:
                problems.append(f"{short_path(store.file(step, held_out))} is damaged.")
    return [kind for kind in kinds if kind]


def _read_eval_prompts(file: Place) -> list[Answers]:
    rows = (x for x in read_rows(file) if type(x.get("step")) is int and {"prompt", "completion"} <= x.keys())
    kept: list[Answers] = []
    for step, own in groupby(rows, lambda row: row["step"]):
        kept[1:] = [of_eval_prompts(step, list(own))]
    return kept
