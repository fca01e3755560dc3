"""The sampler that needs no server. Each rank runs a whole model of its own, on the engine's weights."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import isfinite

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hyperlaunch.config.job import Job
from hyperlaunch.distributed.device import upload
from hyperlaunch.engine.engine import Engine
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.ir.source import raised_at
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.lora import adapters
from hyperlaunch.nn.experts.stacked import as_routed_experts, expert_stacks
from hyperlaunch.sampling.draw import draw
from hyperlaunch.sampling.memory import BatchCost, cache_budget, keeps_packed
from hyperlaunch.sampling.rows import CachedRows, Rows, UncachedRows, takes_padding
from hyperlaunch.sampling.sampler import Answer, Request, Sampler
from hyperlaunch.sampling.twin import build_twin, has_cache
from hyperlaunch.sampling.twin_weights import TwinWeights

_FINISHED_SHARE = 1 / 8  # Dropping rows copies the cache, so it waits for so many.
# A call of the model takes about as long as computing so many more tokens in it. That bounds the padding.
_TOKENS_A_CALL_COSTS = {"cpu": 16, "cuda": 1024}
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class _Draft:
    """An answer while it is being written."""

    request: Request
    generator: np.random.Generator
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    is_finished: bool = False


_Batch = list[list[_Draft]]  # by prompt


class EmbeddedSampler(Sampler):
    def __init__(
        self, job: Job, model: BuiltModel, engine: Engine, end_tokens: Collection[int], supervisor: Supervisor
    ) -> None:
        self.ranks, self._supervisor = range(engine.world.size), supervisor
        self._device, self._dtype, self._end_tokens = engine.world.device, engine.dtype, frozenset(end_tokens)
        is_gpu = self._device.type == "cuda"
        gpu_bytes = torch.cuda.get_device_properties(self._device).total_memory if is_gpu else None
        self._model, self._has_cache = build_twin(job.model, model), has_cache(model)
        self._tower = model.tower
        self._weights = TwinWeights(self._model, model, engine, keeps_packed(model, engine.dtype, gpu_bytes))
        self._cost = BatchCost.of(model, engine.dtype)
        self._budget = cache_budget(job.recipe.generation, gpu_bytes)
        # In an answer, the trainer would take this token for a picture's.
        self._barred = model.tower.config.image_token_id if model.tower else None
        self._takes_padding = self._has_cache and takes_padding(self._model)
        self._adapts_experts = not adapters(self._model).keys().isdisjoint(expert_stacks(self._model))

    def load_weights(self, step: int) -> None:
        self._weights.load()

    def release(self) -> None:
        if self._device.type == "cuda":
            self._weights.release()

    def sample(self, requests: Sequence[Request]) -> list[list[Answer]]:
        groups = [
            [_Draft(request, np.random.default_rng([request.seed, i])) for i in range(request.num_answers)]
            for request in requests
        ]
        with self._running():
            for batch in self._batches(groups):
                self._write(batch)
        return [[Answer(x.ids, x.logprobs, not self._has_ended(x)) for x in group] for group in groups]

    def _batches(self, groups: Sequence[list[_Draft]]) -> Iterator[_Batch]:
        """Prompts of like lengths go together. Only a group that does not fit by itself is split."""
        batch: _Batch = []
        waiting = [group for group in groups if group and group[0].request.max_tokens > 0]
        for group in sorted(waiting, key=lambda x: (x[0].request.temperature, len(x[0].request.prompt_ids))):
            if batch and not self._go_together([*batch, group]):
                yield batch
                batch = []
            size = next((size for size in range(len(group), 1, -1) if self._fit([group[:size]])), 1)
            *whole_batches, last = (group[first : first + size] for first in range(0, len(group), size))
            yield from ([part] for part in whole_batches)
            batch.append(last)
        if batch:
            yield batch

    def _go_together(self, batch: _Batch) -> bool:
        """Its last prompt is the longest."""
        requests = [group[0].request for group in batch]
        if self._tower and self._tower.family is None and any(request.pictures for request in requests):
            return False  # Its processor may treat a picture otherwise beside others.
        padding = sum(len(requests[-1].prompt_ids) - len(request.prompt_ids) for request in requests)
        saved = _TOKENS_A_CALL_COSTS[self._device.type] * requests[-1].max_tokens
        is_worth_it = padding <= (saved if self._takes_padding else 0)
        return requests[0].temperature == requests[-1].temperature and is_worth_it and self._fit(batch)

    def _fit(self, batch: _Batch) -> bool:
        requests = [group[0].request for group in batch]
        lengths = max(len(x.prompt_ids) for x in requests), max(x.max_tokens for x in requests)
        return self._cost.num_bytes(len(batch), sum(map(len, batch)), *lengths) <= self._budget

    def _write(self, batch: _Batch) -> None:
        rows = self._begin([group[0].request for group in batch])
        drafts = [draft for group in batch for draft in group]
        if len(drafts) > len(batch):
            rows.select(self._indices([row for row, group in enumerate(batch) for _ in group]))
        while True:
            self._supervisor.beat()
            if self._supervisor.stop_signal is not None:
                raise Stopped(self._supervisor.stop_signal)
            generators = [draft.generator for draft in drafts]
            tokens, logprobs = draw(rows.logits, drafts[0].request.temperature, generators, self._barred)
            for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
                self._extend(draft, token, logprob)
            unfinished = [row for row, draft in enumerate(drafts) if not draft.is_finished]
            if not unfinished:
                return
            # A row at its limit goes at once, since the model may have no further position for it.
            num_drawn = len(drafts[unfinished[0]].ids)  # also by the rows that have ended, and are still here
            is_any_full = any(draft.request.max_tokens == num_drawn for draft in drafts)
            if is_any_full or len(unfinished) <= (1 - _FINISHED_SHARE) * len(drafts):
                rows.select(kept := self._indices(unfinished))
                drafts, tokens = [drafts[row] for row in unfinished], tokens[kept]
            rows.append(tokens)

    def _begin(self, requests: Sequence[Request]) -> Rows:
        if self._has_cache:
            return CachedRows(self._model, requests, self._tower)
        return UncachedRows(self._model, requests, self._device)

    def _extend(self, draft: _Draft, token: int, logprob: float) -> None:
        if draft.is_finished:
            return
        if not isfinite(logprob):
            fix = "precision=bf16 or fp32" if self._dtype == torch.float16 else "a lower optimizer.lr"
            raise HyperlaunchError(
                f"The model gives logits that are not finite, so it cannot sample. Use {fix}."
            )
        draft.ids.append(token)
        draft.logprobs.append(logprob)
        draft.is_finished = self._has_ended(draft) or len(draft.ids) == draft.request.max_tokens

    def _has_ended(self, draft: _Draft) -> bool:
        return bool(draft.ids) and draft.ids[-1] in self._end_tokens

    def _indices(self, rows: list[int]) -> torch.Tensor:
        return upload(torch.tensor(rows), self._device)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A user's model may keep a tensor for later, and training cannot use one from inference mode.
            stack.enter_context(torch.inference_mode() if self._has_cache else torch.no_grad())
            stack.enter_context(torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32))
            stack.enter_context(sdpa_kernel(_KERNELS))  # cuDNN would make a plan for each new length.
            if self._adapts_experts:
                stack.enter_context(as_routed_experts(self._model))
            try:
                yield
            except (HyperlaunchError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if self._has_cache or "allocate" in str(error):
                    raise
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise InputError(
                    f"{raised_at(error)}: the model fails in sampling: {type(error).__name__}: {reason}. Let "
                    "its forward map tokens of any length up to train.seq_len to logits."
                ) from error
