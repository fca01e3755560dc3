"""What the user sees: plain lines, and under them a live bar where there is a terminal."""

import contextlib
import logging
import math
import statistics
import sys
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Self, TextIO

from hyperlaunch.data.run_length import RunLength
from hyperlaunch.report.answers import Answers
from hyperlaunch.rollouts.metrics import EACH_REWARD
from hyperlaunch.run_folder.step_log import Row

if TYPE_CHECKING:
    from rich.progress import Progress


log = logging.getLogger(__name__)

_PACKAGE = logging.getLogger("hyperlaunch")
_STEPS_OF_A_SHORT_RUN = 50
_NO_TERMS = ("loss", "perplexity", "tokens")
_OF_SAMPLING = {
    "answer_tokens": "length {:.1f}",
    "cut_off": "cut off {:.0%}",
    "entropy": "entropy {:.3f}",
    "kl": "KL {:.3g}",
    "sampler_gap": "sampler gap {:.1e}",
}


class Display(logging.Handler):
    """While it is entered, it takes all that the package logs. `console` is None on all ranks but the first.

    Every line goes to the rank's log, and all but those of `debug` go to the console too.
    """

    def __init__(
        self,
        console: TextIO | None,
        every: int | None = 1,
        with_names: Callable[[str], str] = str,
    ) -> None:
        super().__init__()
        self.console, self.every = console, every
        self._with_names = with_names
        self._recent: deque[Row] = deque(maxlen=20)
        self._bar: Progress | None = None
        self._lock = threading.Lock()  # The checkpoint thread speaks too.

    def __enter__(self) -> Self:
        self._settings = _PACKAGE.level, _PACKAGE.propagate
        _PACKAGE.setLevel(logging.DEBUG)
        _PACKAGE.propagate = False  # The user's code may have a handler of its own.
        _PACKAGE.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        _PACKAGE.removeHandler(self)
        level, _PACKAGE.propagate = self._settings
        _PACKAGE.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        """A closed terminal or a full disk under the log is no reason to lose a run."""
        text = self._with_names(record.getMessage())
        with contextlib.suppress(OSError):
            print(text, flush=True)
        if record.levelno <= logging.DEBUG:
            return
        with self._lock, contextlib.suppress(OSError):
            if self._bar is not None:
                self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
            elif self.console is not None:
                print(text, file=self.console, flush=True)

    def show_step(self, row: Row, length: RunLength) -> None:
        step, first = int(row["step"]), not self._recent
        self._recent.append(row)
        if first and self.console is not None and self.console.isatty():
            self._start_bar(self.console, step, length.last_step)
        if math.isinf(row["grad_norm"]):  # In any other case, the run has stopped.
            scale = row["loss_scale"] / 2
            log.info(f"Step {step} overflowed fp16 and was skipped. The loss scale falls to {scale:,.0f}.")
        every = self.every or (1 if length.last_step <= _STEPS_OF_A_SHORT_RUN else 10)
        prints = first or step % every == 0 or step == length.last_step
        if not prints and self._bar is None:
            return
        # The median passes over the first step, which warms the device up.
        step_s = statistics.median_low(recent["step_s"] for recent in self._recent)
        typical = sorted(self._recent, key=lambda recent: recent["real_tokens_per_s"])[len(self._recent) // 2]
        speed = f"{typical['real_tokens_per_s']:,.0f} tokens/s"
        if "mfu" in typical:
            speed += f"  MFU {typical['mfu']:.1%}"
        memory = f"{row['peak_memory_bytes'] / 2**30:.2f} GiB"
        left = f"{timedelta(seconds=round(step_s * (length.last_step - step)))} left"
        figure = "reward" if "reward" in row else "loss"  # The loss of GRPO stays near 0, and says little.
        head = f"step {step}/{length.last_step}  {figure} {row[figure]:.4f}"
        epoch = f"epoch {row['epoch']:.2f}"
        if prints:
            detail = f"grad norm {row['grad_norm']:.3g}  lr {row['lr']:.2e}"
            if "accuracy" in row:
                detail = f"accuracy {row['accuracy']:.3f}  {detail}"
            detail = "  ".join([*_describe_sampling(row), detail])
            if length.by_epoch:
                detail = f"{epoch}  {detail}"
            log.info(f"{head}  {detail}  {speed}  {memory}" + ("" if self._bar else f"  {left}"))
        if self._bar is not None:
            task = self._bar.task_ids[0]
            tail = f"{speed}  {memory}  {left}"
            self._bar.update(task, completed=step, description=f"{head}  {epoch}", tail=tail)

    def show_answers(self, answers: Answers, num_prompts: int | None = None) -> None:
        lines = answers.lines(sys.stdout.encoding or "utf-8", num_prompts)
        log.info("\n".join([f"{answers.title} at step {answers.step}:", *lines]))

    def _start_bar(self, stream: TextIO, step: int, last_step: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        bar = Progress(
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[tail]}", markup=False),
            console=Console(file=stream),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task("", total=last_step, completed=step, tail="")
        with contextlib.suppress(OSError):
            bar.start()
            bar.console.show_cursor(True)  # A killed rank could not give it back.
            self._bar = bar

    def end_bar(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            bar, self._bar = self._bar, None
            if bar is not None:
                bar.stop()


def _describe_sampling(row: Row) -> list[str]:
    """Each function's reward, if there are several, and what the answers were like."""
    each = {name.removeprefix(EACH_REWARD): x for name, x in row.items() if name.startswith(EACH_REWARD)}
    rewards = [f"({', '.join(f'{name} {x:.3g}' for name, x in each.items())})"] if len(each) > 1 else []
    return [*rewards, *(form.format(row[name]) for name, form in _OF_SAMPLING.items() if name in row)]


def describe_evaluation(number: int, row: Row) -> str:
    if "eval_reward" in row:
        details = _describe_sampling({name.removeprefix("eval_"): x for name, x in row.items()})
        return "  ".join([f"step {number}  eval reward {row['eval_reward']:.4f}", *details])
    perplexity = f"  perplexity {row['eval_perplexity']:.6g}" if "eval_perplexity" in row else ""
    others = [name for name in row if name.startswith("eval_") and name[5:] not in _NO_TERMS]
    terms = "".join(f"  {name[5:]} {row[name]:.4g}" for name in others)
    over = f"  over {row['eval_tokens']:,} tokens" if "eval_tokens" in row else ""
    return f"step {number}  eval loss {row['eval_loss']:.6f}{perplexity}{terms}{over}"
