"""Run the model as it is, a micro-batch at a time. It may branch on values, keep state, and have hooks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.compat import divide_each
from hyperlaunch.config.schema.pass_config import MoeConfig
from hyperlaunch.data.samples import SUBTREE_ENDS
from hyperlaunch.distributed.device import sum_of_squares
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.eager.attributes import (
    ChangingState,
    copies_of_attributes,
    holders_of,
    with_attributes,
)
from hyperlaunch.engine.eager.calls import Recomputed, around_call
from hyperlaunch.engine.eager.first_call import needs_targets
from hyperlaunch.engine.eager.loss import StepLoss
from hyperlaunch.engine.eager.weights import LocalWeights
from hyperlaunch.engine.engine import Engine, TrimmedBatch
from hyperlaunch.engine.shards import WeightSource
from hyperlaunch.engine.totals import Totals
from hyperlaunch.engine.trimming import Shape, Trimmer, TypicalSteps
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.capture.attention import written_out
from hyperlaunch.graph.capture.model_layout import describe_state
from hyperlaunch.graph.capture.python_state import has_users_code, restored, state_of
from hyperlaunch.graph.ir.fp16_range import WithinFp16
from hyperlaunch.graph.ir.recurrent_ops import OP_FOR
from hyperlaunch.graph.ir.source import raised_at
from hyperlaunch.graph.ir.step import CompileSpec, ModelLayout
from hyperlaunch.graph.lowering.recurrent import kernels
from hyperlaunch.models.vision.forward import request_for
from hyperlaunch.models.vision.tower import Tower
from hyperlaunch.nn.experts.stacked import as_routed_experts, stacked_experts
from hyperlaunch.nn.flex import intercept_flex_attention
from hyperlaunch.nn.recurrent.layers import run_by
from hyperlaunch.nn.recurrent.swapped import as_recurrent_layers
from hyperlaunch.objectives.balance import with_models_weight
from hyperlaunch.objectives.documents import has_pairs, in_round, num_rows, parts_of, rounds_of
from hyperlaunch.objectives.pictures import PICTURES
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, Objective, Row
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
from hyperlaunch.user_code.generators import generators_of, seed_of, seeded
from hyperlaunch.user_code.reachable import name_of

log = logging.getLogger(__name__)


class EagerEngine(Engine):
    """It takes `model` over: the module gets real weights, and on several ranks FSDP2's."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        target: CompileSpec,
        world: World,
        fill: WeightSource,
        seed: int = 0,
    ) -> None:
        self._model, self._objective, self._seed = objective.beside(model), objective, seed
        self._is_users = objective.is_custom or has_users_code(model)
        self._moe = with_models_weight(target.config.moe, model, objective)
        layout = ModelLayout(target)
        describe_state(self._model, layout)
        for path in stacked_experts(model):
            for name in layout.modules[path].values():
                layout.state[name].of_experts = len(layout.state[name].shape) == 3
        if (policy := target.config.recompute.policy) != "none":
            for block in map(self._model.module_at, layout.blocks):
                around_call(block, Recomputed(block, is_selective=policy == "selective"))
        self._weights = _weights_for(world)(self._model, layout, world, fill, self._is_users)
        inputs = objective.inputs(target.batch) | {IS_SAMPLE: Row(torch.bool)}
        super().__init__(layout, inputs, self._weights.shards, world)
        self._state = ChangingState(self._model, self._weights.saved_buffers, world.device)
        self._generators = generators_of(self._model) if self._is_users else []
        self._holders = holders_of(self._model)
        self._needs_trial = self._is_users and not objective.is_custom
        self._with_targets = self._has_stepped = False
        self._needs_two_rows = any(isinstance(x, nn.BatchNorm1d) and x.training for x in model.modules())

    def trimmer(self, steps: TypicalSteps = (), num_steps: int = 0, training: bool = True) -> Trimmer:
        """A model may mix the rows of a micro-batch, and its random numbers go by that too."""
        batch = self.target.batch
        whole = Shape(batch.micro_batch_size, batch.seq_len)
        return Trimmer(batch, self.mesh, self.world.rank, whole, keeps_micro_batches=True)

    def _forward_and_backward(self, batch: Batch) -> tuple[Totals, Tensor, dict[str, Tensor]]:
        buffers = self._weights.saved_buffers
        before = {} if self._has_stepped else {name: self.shards[name].tensor.clone() for name in buffers}
        self._weights.begin()
        totals = self._run(
            self._without_lone_row(self._on_host(batch)), self._rows_of(batch), self._moe, self.index
        )
        gradients = self._weights.end_step()
        self._weights.settle_buffers()
        if self.loss_scale is not None and gradients:
            divide_each(list(gradients.values()), self.loss_scale.value)
        if not self._has_stepped:
            self._check_first_step(totals, before)
        self._has_stepped = True
        owned = [gradient for name, gradient in gradients.items() if self.shards[name].owner]
        squares = self.world.gather(sum_of_squares(owned, self.world.device).item())
        return totals, torch.tensor(sum(squares), device=self.world.device), gradients

    def measure(self, batch: Batch) -> Totals:
        model, was_training = self._model.model, self._model.model.training
        self._weights.begin()
        with self._leaving_no_trace(), torch.no_grad():
            model.eval()
            totals = self._run(self._on_host(batch), self._rows_of(batch), MoeConfig(), index=0)
            self._weights.end_evaluation()
            model.train(was_training)  # It may undo more than a flag, as a layer does that has merged LoRA.
        return totals

    def look_ahead(self, batch: Batch) -> None:
        if isinstance(tower := self._objective.tower, Tower) and not has_pairs(batch):
            for part in parts_of(batch):
                if request := request_for(tower, part[PICTURES][0].numpy()):
                    tower.reader.ask(request)

    def save_state(self, snapshot: Snapshot) -> None:
        super().save_state(snapshot)
        snapshot.local["model"] = self._state.changed()

    def restore_state(self, saved: Reader) -> None:
        super().restore_state(saved)
        self._state.restore(saved.local("model", self.world.rank) or {})

    def _rows_of(self, batch: Batch) -> Tensor:
        """[rows, 2]: each one's place in the global batch, and how many of its tokens the model gets."""
        places, whole = self.places_of(batch), self.target.batch
        # Packed padding is a document of its own. Otherwise a user's model may go by the length of its rows.
        may_cut = not self._objective.may_count_padding and (whole.packed or not self._is_users)
        if not may_cut or not isinstance(batch, TrimmedBatch):
            return torch.tensor([(place, whole.seq_len) for place in places])
        return torch.tensor([(place, batch.arrangement.lengths[place]) for place in places])

    def _on_host(self, batch: Batch) -> Batch:
        given = {IS_SAMPLE: torch.ones(num_rows(batch), dtype=torch.bool), **batch}
        return {name: given[name].to("cpu", row.dtype) for name, row in self.inputs.items()}

    def _without_lone_row(self, batch: Batch) -> Batch:
        """The last micro-batch of an epoch may have one sample, over which BatchNorm cannot normalize."""
        is_sample = batch[IS_SAMPLE].view(-1, self.target.batch.micro_batch_size)
        is_alone = is_sample & (is_sample.sum(1, keepdim=True) == 1) & (is_sample.shape[1] > 1)
        if not self._needs_two_rows or not any(self.world.gather(bool(is_alone.any()))):
            return batch
        log.info(f"Step {self.index} leaves out its last sample, since BatchNorm needs two in a micro-batch.")
        return {**batch, IS_SAMPLE: (is_sample & ~is_alone).flatten()}

    def _run(self, batch: Batch, rows: Tensor, moe: MoeConfig, index: int) -> Totals:
        buffers = {id(self.shards[name].tensor): name for name in self._weights.saved_buffers}
        whole = self.target.batch
        loss = StepLoss(self._model, self._objective, self.inputs, whole, batch, self.world, moe, buffers)
        size = whole.micro_batch_size
        with self._as_plain_code():
            if self._needs_trial and not self._has_stepped:
                self._with_targets = self._try_model(batch)
            for first in range(0, len(rows), size):
                micro_batch = {name: x[first : first + size] for name, x in batch.items()}
                places, lengths = rows[first : first + size].unbind(1)
                with self._seeded(seed_of(self._seed, index, int(places.max()) // size * size)):
                    rounds = self._in_rounds(micro_batch, moe)
                    for due in rounds:
                        is_last = first + size == len(rows) and due is rounds[-1]
                        with self._autocast():
                            compute = partial(loss.of, due, places, lengths, self._with_targets)
                            share = self._weights.forward(compute, is_last)
                        if share.requires_grad:
                            (share * self.loss_scale.value if self.loss_scale else share).backward()
        return loss.totals()

    def _in_rounds(self, batch: Batch, moe: MoeConfig) -> list[Batch]:
        """As many on every rank. A term that is a function of a whole row needs all of it at once."""
        has_terms_of_rows = moe.has_terms or moe.bias_rate or any(self._objective.reads.values())
        if SUBTREE_ENDS not in batch or has_terms_of_rows:
            return [batch]
        rounds = rounds_of(batch)
        count = max(self.world.gather(int(rounds.max()))) + 1
        return [in_round(batch, rounds == number) for number in range(count)] if count > 1 else [batch]

    def _try_model(self, batch: Batch) -> bool:
        size, found = self.target.batch.micro_batch_size, []
        rows = {name: batch[name][:size].to(self.world.device) for name in ("tokens", "labels")}

        def attempt() -> Tensor:
            found.append(needs_targets(self._model.model, self._objective, rows))
            return torch.zeros((), device=self.world.device)

        with self._leaving_no_trace(), self._seeded(self._seed), self._autocast():
            self._weights.forward(attempt, is_last=True)
        self._weights.end_evaluation()
        return found[0]

    def _check_first_step(self, totals: Totals, buffers_before: dict[str, Tensor]) -> None:
        """Refuse keys that have had no effect, and say what makes the result depend on the layout."""
        if not totals.loads:
            self.target.config.moe.refuse_without_experts()
        kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        norms = [path for path, x in self._model.model.named_modules() if isinstance(x, kinds) and x.training]
        if norms:
            log.info(
                f"{norms[0]} normalizes over a micro-batch, so the result depends on train.micro_batch_size."
            )
        elif self._is_users and self.target.batch.micro_batch_size > 1:
            log.info("If the model mixes the rows of a batch, the result depends on train.micro_batch_size.")
        changed = [name for name, x in buffers_before.items() if not torch.equal(x, self.shards[name].tensor)]
        changed += map(name_of, self._state.changed())
        if changed := [name for names in self.world.gather(changed) for name in names]:
            log.info(
                f"The model changes {changed[0]} as it runs, so the result may depend on the number of "
                "ranks: each sees its own rows, and after a step all take the first one's buffers."
            )

    def _autocast(self) -> torch.autocast:
        """A cached cast would be missing from what a recomputed block repeats."""
        return torch.autocast(
            self.world.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False
        )

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """By the step and the first row, so that no number of ranks and no resume changes the numbers."""
        with seeded(seed, self._generators):
            if self.world.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """An evaluation follows its step's checkpoint, so what it changed would be lost on a resume."""
        with restored(state_of(self._model)), with_attributes(copies_of_attributes(self._holders)):
            yield

    @contextmanager
    def _as_plain_code(self) -> Iterator[None]:
        """This spans backward too, which may recompute. A fault of the first step would only come again."""
        with ExitStack() as stack:
            stack.enter_context(as_routed_experts(self._model))
            stack.enter_context(as_recurrent_layers(*self._model.by_prefix().values()))
            stack.enter_context(run_by(_run_recurrent))
            if self.dtype == torch.float16:
                stack.enter_context(WithinFp16())
            if self.world.device.type == "cpu" and self._is_users:  # FlexAttention has no backward there.
                stack.enter_context(intercept_flex_attention(written_out.flex_attention))
            try:
                yield
            except (HyperlaunchError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if self._has_stepped or "allocate" in str(error):
                    raise
                raise self._explained(error) from error

    def _explained(self, error: Exception) -> InputError:
        reason, fix = str(error).strip().partition("\n")[0].rstrip("."), ""
        if "DTensor" in reason:
            fix = " It reads a block's weights outside of its call. Use fsdp.reshard_after_forward=false."
        elif "selective activation checkpoint" in reason.lower():
            fix = " Use recompute.policy=full."
        elif self.target.batch.packed:
            fix = " It gets each document at its own length. With data.pack=false, all have train.seq_len."
        return InputError(f"{raised_at(error)}: the model fails: {type(error).__name__}: {reason}.{fix}")


def _run_recurrent(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """By the kernels of a captured step. Each row is one document here."""
    with torch.autocast(args[0].device.type, enabled=False):
        return kernels.run(OP_FOR[function], *args, None, False)


def _weights_for(world: World) -> type[LocalWeights]:
    if world.size == 1:
        return LocalWeights
    from hyperlaunch.engine.eager.sharded import ShardedWeights  # FSDP2 takes a second to import.

    return ShardedWeights
