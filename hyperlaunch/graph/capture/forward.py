"""Record a model's forward and its objective as the ops that the user called, without memory or compute."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from hyperlaunch.compat import DEPENDS_ON_DATA, gradient_hooks, intercept_autograd_functions
from hyperlaunch.errors import CannotCapture, HyperlaunchError, InputError
from hyperlaunch.graph.analysis.cost import model_flops
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.capture.attention.describe import describe_attention
from hyperlaunch.graph.capture.autograd_guard import AutogradGuard
from hyperlaunch.graph.capture.batch_dims import growing_dim, sizes_with_rows_interleaved
from hyperlaunch.graph.capture.experts import check_mixture, record_balance, record_experts, with_router_loss
from hyperlaunch.graph.capture.findings import CaptureFindings
from hyperlaunch.graph.capture.model_layout import describe_state
from hyperlaunch.graph.capture.mutations import remove_mutations
from hyperlaunch.graph.capture.python_state import has_users_code, refuse_changing_state, restored, state_of
from hyperlaunch.graph.capture.recurrent import record_recurrent, skip_whole_parts
from hyperlaunch.graph.capture.returned_losses import labels_keyword, refuse_dropped_losses
from hyperlaunch.graph.capture.rewritten_ops import CaptureRecorder
from hyperlaunch.graph.capture.row_mixing import first_other_op, refuse_mixed_rows
from hyperlaunch.graph.capture.terms import record_scores, record_terms
from hyperlaunch.graph.ir.effects import Effect, remove_dead
from hyperlaunch.graph.ir.source import raised_at
from hyperlaunch.graph.ir.step import (
    OBJECTIVE,
    CompileSpec,
    Input,
    InputKind,
    Label,
    StepGraph,
    label,
    tensors,
)
from hyperlaunch.graph.lowering.random_ops import Draw
from hyperlaunch.graph.sharding.projections import Stretches, projection_of, sections_of
from hyperlaunch.nn.experts.routed import mixed_by, observed_by
from hyperlaunch.nn.flex import intercept_flex_attention
from hyperlaunch.nn.logits import NoLogits, call_for_logits, logits_in
from hyperlaunch.nn.recurrent.layers import run_by
from hyperlaunch.nn.recurrent.swapped import as_recurrent_layers
from hyperlaunch.objectives.balance import ROUTER_LOSS, weight_in_config
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.objectives.scores import scored_by
from hyperlaunch.objectives.terms import Batch, ModelWithLoss, Objective
from hyperlaunch.user_code.generators import GENERATORS

_OF_FAKE_TENSORS = re.compile("fake|meta |subclass|data pointer|UnsupportedOperator", re.IGNORECASE)
Recorded = Callable[[int], tuple[StepGraph, CaptureFindings]]


def capture(model: nn.Module, target: CompileSpec, objective: Objective = NEXT_TOKEN) -> StepGraph:
    """The forward graph of one micro-batch, whole. Parameters are inputs in the type of compute."""
    return capture_with_findings(model, target, objective)[0]


def capture_with_findings(
    model: nn.Module, target: CompileSpec, objective: Objective = NEXT_TOKEN
) -> tuple[StepGraph, CaptureFindings]:
    given, target = target.config.moe, with_router_loss(target, model, objective)
    record = partial(_record, model, objective)
    # The recordings that checks compare with each other, by the size of the micro-batch.
    recorded = cache(lambda num_rows: record(_with_rows(target, num_rows)))
    step, findings = recorded(target.batch.micro_batch_size)
    if findings.draws:
        draws = _as_uncut(record, target, findings.draws)
        if batch_dims := _batch_dims(recorded, step, findings):
            draws = [replace(draw, batch_dim=dim) for draw, dim in zip(draws, batch_dims, strict=True)]
        if draws != findings.draws:
            messages = findings.layout_dependent
            step, findings = record(target, draws)
            findings.layout_dependent = messages
    step = copy.copy(step)
    remove_mutations(step)
    is_unknown = runs_users_code(model, objective)
    if is_unknown:
        _check_further_calls(model, objective, target, findings.with_targets)
    if is_unknown or any(weight is not None for weight in objective.reads.values()):
        _check_rows(recorded, target.batch.micro_batch_size, objective)
    skip_whole_parts(step.graph)
    remove_dead(step.graph)
    findings.ignored += check_mixture(step, given)
    describe_attention(step)
    remove_dead(step.graph, also=(Effect.INPUT,))
    known: dict[Any, Stretches] = {}
    for projection in filter(None, map(projection_of, step.nodes())):
        if step.state[projection.weight].trainable and (sizes := sections_of(projection, known)):
            step.state[projection.weight].sections = projection.output_dim, sizes
    step.flops = model_flops(step) * target.batch.global_batch_size / target.batch.micro_batch_size
    step.capture_again = partial(capture, model, objective=objective)
    return step, findings


def runs_users_code(model: nn.Module, objective: Objective) -> bool:
    """Only such code is recorded again to be checked, since that takes some times as long as a capture."""
    return objective.is_custom or any(map(has_users_code, objective.beside(model).by_prefix().values()))


def _with_rows(target: CompileSpec, num_rows: int) -> CompileSpec:
    return replace(target, batch=replace(target.batch, micro_batch_size=num_rows))


def _check_rows(recorded: Recorded, micro_batch_size: int, objective: Objective) -> None:
    num_rows, is_strict = max(micro_batch_size, 2), objective.is_custom  # One row would broadcast.
    try:
        (smaller, findings), (larger, _) = recorded(num_rows), recorded(2 * num_rows)
    except InputError:
        if is_strict:
            raise
        return  # The model takes only one size, so no run can have another.
    # A loop over the rows cannot be followed, but it has nothing to mix where there is one.
    if is_strict or micro_batch_size > 1 or not first_other_op(smaller, larger):
        refuse_mixed_rows(smaller, larger, findings.summed)


def _check_further_calls(
    model: nn.Module, objective: Objective, target: CompileSpec, with_targets: bool
) -> None:
    """What the one call of a step does not show. This recording is thrown away."""
    model_with_loss = objective.beside(model)
    with _recording(model_with_loss, objective, target) as recorder:
        state, batch = _inputs(recorder, with_targets=False)

        def call() -> Any:
            # Each call gets targets of its own, or the second would seem to read what the first has left.
            return model_with_loss.call(state, batch | _targets(batch, with_targets))

        refuse_changing_state(state_of(model_with_loss), recorder, call)
        if objective.is_custom or with_targets or not (keyword := labels_keyword(model)):
            return
        labelled = replace(objective, function=partial(_run_with_labels, keyword)).beside(model)
        try:
            with observed_by(partial(record_balance, recorder)):
                output = labelled.call(state, batch)
        except Exception:  # The step does not take this way through the model, so it need not be captured.
            return
        _check_losses(recorder, model, output)


def _run_with_labels(keyword: str, model: nn.Module, batch: Batch) -> Any:
    return model(batch["tokens"], **{keyword: batch["labels"].clamp(min=0)})


def _check_losses(recorder: CaptureRecorder, model: nn.Module, output: Any) -> None:
    step, logits = recorder.step, None
    if step.target.training:
        with suppress(NoLogits):  # With labels, a model may return its loss alone.
            logits = logits_in(model, output, recorder.feed("tokens").shape)
        named = set(step.objective.reads)
        if step.loads and weight_in_config(model) is not None:
            named.add(ROUTER_LOSS)
        refuse_dropped_losses(recorder, output, logits, named)


def _as_uncut(record: Callable[..., Any], target: CompileSpec, draws: list[Draw]) -> list[Draw]:
    """With the shapes that they have in rows of the run's own length, so that cutting changes no number."""
    batch = target.batch
    if batch.seq_len == batch.uncut.seq_len:
        return draws
    uncut = record(replace(target, batch=replace(batch, seq_len=batch.uncut.seq_len)))[1].draws
    if [(x.source, len(x.shape)) for x in uncut] != [(x.source, len(x.shape)) for x in draws]:
        raise InputError(f"{draws[0].source}: the model draws other random numbers for a shorter sequence.")
    return uncut


def _batch_dims(recorded: Recorded, step: StepGraph, findings: CaptureFindings) -> list[int | None]:
    """The dim of each draw that grows with the batch. Only a second capture, with more rows, shows it."""
    try:
        larger_step, larger_findings = recorded(2 * step.target.batch.micro_batch_size)
    except InputError:  # the model takes only one batch size
        larger_step, larger_findings = step, CaptureFindings()
    others = larger_findings.draws
    if [len(draw.shape) for draw in others] != [len(draw.shape) for draw in findings.draws]:
        first = findings.draws[0]
        findings.layout_dependent.append(
            f"{first.source}: the numbers that {first.op} draws depend on train.micro_batch_size, since "
            "the model runs other ops for another batch size. Draw for all rows in one call."
        )
        return []
    dims = [growing_dim(draw.shape, other.shape) for draw, other in zip(findings.draws, others, strict=True)]
    interleaved = sizes_with_rows_interleaved(step, larger_step)
    findings.layout_dependent += dict.fromkeys(
        f"{draw.source}: the numbers that {draw.op} draws depend on train.micro_batch_size, since the batch "
        "has been merged into an earlier dim. Draw before merging, or put the batch first."
        for draw, dim in zip(findings.draws, dims, strict=True)
        if dim is not None and draw.shape[dim] in interleaved
    )
    return dims


def _record(
    model: nn.Module, objective: Objective, target: CompileSpec, draws: Sequence[Draw] = ()
) -> tuple[StepGraph, CaptureFindings]:
    attempt = partial(_record_once, model, objective, target, draws)
    return attempt(False) if objective.is_custom else call_for_logits(model, attempt)


def _record_once(
    model: nn.Module,
    objective: Objective,
    target: CompileSpec,
    draws: Sequence[Draw],
    with_targets: bool,
) -> tuple[StepGraph, CaptureFindings]:
    model_with_loss, outputs = objective.beside(model), []
    with _recording(model_with_loss, objective, target, draws) as recorder:
        with (
            model.register_forward_hook(lambda _module, _args, output: outputs.append(output)),
            model.register_forward_pre_hook(partial(_note_inputs, recorder), with_kwargs=True),
            observed_by(partial(record_balance, recorder) if target.training else None),
        ):
            terms = model_with_loss.call(*_inputs(recorder, with_targets))
        recorder.label = replace(recorder.label, source="")
        summed = [recorder.node(values) for values in record_terms(recorder, terms)]
        if not objective.is_custom:
            _check_losses(recorder, model, outputs[-1])
    step = recorder.step
    if objective.is_custom:  # It may call a part of the model, or a method other than forward.
        _note_sources(step, [node for node in step.nodes() if label(node).module not in ("", OBJECTIVE)])
    return step, CaptureFindings(recorder.draws, summed=summed, with_targets=with_targets)


@contextmanager
def _recording(
    model_with_loss: ModelWithLoss,
    objective: Objective,
    target: CompileSpec,
    draws: Sequence[Draw] = (),
) -> Iterator[CaptureRecorder]:
    step = StepGraph(target, objective=objective)
    _refuse_gradient_hooks(model_with_loss)
    describe_state(model_with_loss, step)
    recorder = CaptureRecorder(step, draws)
    recorder.label = Label(module="" if objective.is_plain else OBJECTIVE)
    with (
        _explained(),
        _in_mode(model_with_loss, target.training),
        _labelled(model_with_loss, recorder),
        intercept_flex_attention(recorder.flex_attention),
        scored_by(record_scores),
        mixed_by(record_experts),
        as_recurrent_layers(*model_with_loss.by_prefix().values()),
        run_by(record_recurrent),
        torch.enable_grad(),
        intercept_autograd_functions(recorder.call_function),
        recorder.recording(),
        AutogradGuard(recorder),
    ):
        yield recorder


def _refuse_gradient_hooks(model_with_loss: ModelWithLoss) -> None:
    for prefix, model in model_with_loss.by_prefix().items():
        for path, module in model.named_modules(prefix=prefix):
            if hooks := gradient_hooks(module):
                code = getattr(hooks[0], "__code__", None)
                line = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
                raise CannotCapture(
                    f"{line}{path or 'the model'} has a gradient hook, which can't be captured. Change a "
                    "gradient in an autograd.Function, and update the weights in an optimizer."
                )


def _inputs(recorder: CaptureRecorder, with_targets: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The state and the batch."""
    step = recorder.step
    state = {
        name: recorder.input(
            Input(InputKind.STATE, name), spec.shape, step.target.dtype if spec.is_parameter else spec.dtype
        )
        for name, spec in step.state.items()
    }
    batch = {name: recorder.feed(name) for name in step.inputs}
    return state, batch | _targets(batch, with_targets)


def _targets(batch: Batch, with_targets: bool) -> dict[str, Tensor]:
    return {"targets": batch["labels"].clamp(min=0)} if with_targets else {}


def _note_inputs(recorder: CaptureRecorder, _module: Any, args: Any, kwargs: Any) -> None:
    _note_sources(recorder.step, [recorder.node(x) for x in tensors((args, kwargs))])


def _note_sources(step: StepGraph, of_model: list[Node]) -> None:
    sources = [node.meta["input"] for node in trace_back(of_model, lambda node: node.op != "placeholder")[1]]
    step.model_inputs |= {source.name for source in sources} & step.inputs.keys()


@contextmanager
def _in_mode(model_with_loss: ModelWithLoss, training: bool) -> Iterator[None]:
    """Training keeps each module's own mode. No data set reseeds the generators meanwhile."""
    with GENERATORS, restored(state_of(model_with_loss)):
        if not training:
            model_with_loss.eval()
        yield


@contextmanager
def _labelled(model_with_loss: ModelWithLoss, recorder: CaptureRecorder) -> Iterator[None]:
    blocks, outer = set(recorder.step.blocks), []

    def enter(path: str, *_: Any) -> None:
        now = recorder.label
        outer.append(now)
        begins = path in blocks and not now.block
        recorder.label = replace(
            now, module=path, unit=now.unit + begins, block=path if begins else now.block
        )

    def leave(*_: Any) -> None:
        now, before = recorder.label, outer.pop()
        recorder.label = replace(before, unit=now.unit + (now.block != before.block))

    with ExitStack() as hooks:
        named = (model.named_modules(prefix=prefix) for prefix, model in model_with_loss.by_prefix().items())
        for path, module in itertools.chain(*named):
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, path), prepend=True))
            hooks.enter_context(module.register_forward_hook(leave))
        yield


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except HyperlaunchError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        opening, reason = (
            f"{raised_at(error)}: the model can't be captured",
            f"{type(error).__name__}: {first_line}",
        )
        if isinstance(error, DEPENDS_ON_DATA):
            raise CannotCapture(
                f"{opening}: it needs a tensor's values (as `if`, .item(), .nonzero() and boolean indexing "
                "do), and the step is captured once, without data. Use torch.where and shapes that do not "
                "depend on values."
            ) from error
        # Any other error would come again with real tensors.
        refusal = CannotCapture if _OF_FAKE_TENSORS.search(reason) else InputError
        raise refusal(f"{opening}: {reason}.") from error
