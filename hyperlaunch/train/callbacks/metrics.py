"""Turn step results into rows, without making the device wait, and stop a run that has diverged."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.engine.engine import Engine, StepResult
from hyperlaunch.engine.loss_scale import WAY_OUT, is_scaled_too_far
from hyperlaunch.graph.analysis.cost import peak_flops
from hyperlaunch.run_folder.health import Diverged
from hyperlaunch.run_folder.step_log import Row
from hyperlaunch.train.loop import Callback

_READ_LATE = ("cuda",)  # Devices that work behind the host.


def ideal_step_s(engine: Engine, hardware: Hardware | None, world_size: int) -> float | None:
    """The time of a step without padding at which MFU would be 1."""
    if hardware is None or not engine.flops:
        return None
    return engine.flops / (peak_flops(hardware, engine.dtype) * world_size)


class _Moment:
    """When the device reaches the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait_since(self, earlier: "_Moment") -> float:
        """Wait for this moment, but not for later work, and return the seconds since `earlier`."""
        if self._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


@dataclass(frozen=True)
class _Pending:
    number: int
    lr: float
    real_share: float
    names: tuple[str, ...]  # of the values after the first three
    values: torch.Tensor  # on the host, and valid once `end` has passed
    start: _Moment
    end: _Moment
    figures: Mapping[str, float]


class Metrics(Callback):
    """On a GPU, a step's row is made while the next step runs. A step that `samples` has waited already."""

    def __init__(
        self,
        device: torch.device,
        tokens_per_step: int,
        ideal_step_s: float | None,
        peak_memory: Callable[[], int],
        emit: Callable[[Row], None],
        samples: bool = False,
    ) -> None:
        self.device, self.tokens_per_step, self.ideal_step_s = device, tokens_per_step, ideal_step_s
        self._peak_memory, self._emit, self._samples = peak_memory, emit, samples
        self._pending: _Pending | None = None
        self._start = _Moment(device)

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        others = dict(result.terms)
        if result.loss_scale is not None:
            others["loss_scale"] = result.loss_scale
        figures = result.loss, result.grad_norm, result.num_tokens, *others.values()
        values = torch.stack([x.double() for x in figures]).to("cpu", non_blocking=True)
        end = _Moment(self.device)
        latest = _Pending(
            number, lr, result.real_share, tuple(others), values, self._start, end, result.figures
        )
        self._start = latest.end
        self.flush()
        self._pending = latest
        if self._samples or self.device.type not in _READ_LATE:
            self.flush()

    def flush(self) -> None:
        if self._pending is None:
            return
        step, self._pending = self._pending, None
        seconds = step.end.wait_since(step.start)
        loss, grad_norm, num_tokens, *rest = step.values.tolist()
        others = dict(zip(step.names, rest, strict=True))
        scale = others.get("loss_scale")
        if not math.isfinite(loss + grad_norm) and not (scale and is_scaled_too_far(loss, grad_norm, scale)):
            in_fp16 = f"{WAY_OUT} Otherwise start" if scale else "Start"
            raise Diverged(
                f"Step {step.number} has loss {loss:.4g} and gradient norm {grad_norm:.4g}. "
                f"It changed no weight and no checkpoint. {in_fp16} again with a lower optimizer.lr or a "
                "longer warm-up in lr_schedule."
            )
        row: Row = {"step": step.number, "loss": loss, "grad_norm": grad_norm, "lr": step.lr}
        real_tokens = round(step.real_share * self.tokens_per_step)
        tokens = real_tokens if self._samples else self.tokens_per_step  # Its batches have no set size.
        row |= {"tokens_per_s": tokens / seconds, "step_s": seconds}
        row |= {"real_tokens_per_s": real_tokens / seconds, "real_tokens": real_tokens}
        row |= {"peak_memory_bytes": self._peak_memory(), "counted_tokens": int(num_tokens)}
        if self.ideal_step_s is not None:
            row["mfu"] = step.real_share * self.ideal_step_s / seconds
        self._emit({**row, **others, **step.figures})

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, every step so far is recorded and has not diverged, and time counts toward no step."""
        self.flush()
        yield
        self._start = _Moment(self.device)
