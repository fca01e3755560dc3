"""What a task gives the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from hyperlaunch.data.run_length import RunLength
from hyperlaunch.data.samples import Samples
from hyperlaunch.engine.batches import training_batches
from hyperlaunch.engine.engine import Engine, StepResult
from hyperlaunch.engine.trimming import Trimmer
from hyperlaunch.objectives.terms import Batch


class Batches(ABC):
    """Its methods are collective."""

    steps: range
    """Those that this launch will take."""

    @abstractmethod
    def of_step(self, number: int) -> Iterator[Batch]:
        """One for each update of the step. Each is asked for once the update before it is made."""

    def checked(self, result: StepResult) -> StepResult:
        """The last batch's result, with the task's own figures. Raising here prevents its update."""
        return result


class DataBatches(Batches):
    """Those of a data set. They do not depend on the weights, so they are read ahead."""

    def __init__(self, samples: Samples, engine: Engine, trimmer: Trimmer, length: RunLength) -> None:
        self.steps = length.steps_left
        self._batches = training_batches(samples, engine.inputs, trimmer, length, engine.look_ahead)

    def of_step(self, number: int) -> Iterator[Batch]:
        yield next(self._batches)[1]
