"""Turn packing off for a model that cannot keep documents apart. The built-in Llama needs no check."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.load import is_packed
from hyperlaunch.models.hub.config import builtin_shape
from hyperlaunch.models.hub.files import resolve_pretrained


def with_safe_packing(
    run: Run, say: Callable[[str], None], weights: bool = True, training: bool = True
) -> Run:
    """With `weights`, a test run may read the buffers of a pretrained model. Else they are made up."""
    if not is_packed(run, training):
        return run
    config = run.model
    folder = (
        None if config.pretrained is None else resolve_pretrained(config.pretrained, False, config.revision)
    )
    shape = builtin_shape(config, folder, run.train.seq_len)
    is_llama = (
        shape is not None and shape.has_attention and not (run.objective.teacher or run.objective.target)
    )
    if is_llama or not (reason := _why_not(run, weights)):
        return run
    say(f"Packing is off, as with data.pack=false. {reason}")
    return replace(run, data=replace(run.data, pack=False))


def _why_not(run: Run, weights: bool) -> str | None:
    import torch

    from hyperlaunch.graph.analysis.document_leaks import CannotPack
    from hyperlaunch.graph.capture.forward import capture
    from hyperlaunch.graph.ir.garbage_collection import without_collection
    from hyperlaunch.graph.ir.step import Target
    from hyperlaunch.models.build import build_model
    from hyperlaunch.passes.forward.pack_documents import PackDocuments

    with_weights = cache(lambda: build_model(run))

    def fill(*args: Any) -> None:
        with_weights().fill(*args)

    batch = run.batch_shape(packed=True)
    target = Target(run.pass_config, Mesh(), batch, Hardware(), torch.float32, torch.device("cpu"))
    with without_collection():
        model = build_model(run, weights=False)
        try:
            step = capture(model.module, target, model.objective)
            PackDocuments(fill if weights else None).run(step)
        except CannotPack as error:
            return error.reason
    return None
