"""Capture a model once for all the layouts that the advice or the search tries."""

from hyperlaunch.graph.ir.garbage_collection import without_collection
from hyperlaunch.graph.ir.step import CompileSpec, StepGraph
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.passes.base import PassReport
from hyperlaunch.passes.order import PassPipeline, for_capture, retarget


class Captures:
    def __init__(self, model: BuiltModel) -> None:
        self.model = model
        self._known: list[tuple[CompileSpec, StepGraph, PassReport]] = []

    @classmethod
    def around(cls, model: "BuiltModel | Captures") -> "Captures":
        return model if isinstance(model, Captures) else cls(model)

    @without_collection()
    def of(self, target: CompileSpec) -> tuple[StepGraph, PassReport]:
        """A step of the caller's own."""
        asked = for_capture(target)
        if all(asked != known for known, _, _ in self._known):
            step, _, report = PassPipeline.capture(self.model.module, asked, self.model.objective)
            self._known.append((asked, step, report))
        step, report = next((step, report) for known, step, report in self._known if known == asked)
        return retarget(step.copy(), target), report
