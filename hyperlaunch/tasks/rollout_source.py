"""Give the sampler the engine's weights, and get scored answers from it, also while a step trains."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from hyperlaunch.data.samples import num_evaluated
from hyperlaunch.launch.ranks.stop_poll import StopPoll
from hyperlaunch.launch.ranks.supervisor import Stopped
from hyperlaunch.rollouts.collector import Collector, Share
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.rollouts.store import RolloutStore
from hyperlaunch.sampling.build import build_sampler
from hyperlaunch.sampling.outcomes import gather_or_raise
from hyperlaunch.sampling.sampler import Sampler
from hyperlaunch.tasks.task import Launch


class RolloutSource:
    """Its methods are collective, but for `close`."""

    def __init__(self, launch: Launch) -> None:
        job, model, world = launch.job, launch.weights.model, launch.engine.world
        self._launch, self._supervisor = launch, launch.supervisor
        with launch.supervisor.busy("starting the sampler"):
            self._sampler = build_sampler(job, model, launch.engine, launch.data, launch.supervisor)
        self.collector = Collector(
            job, launch.data, model.pretrained_dir, self._sampler, world, launch.supervisor
        )
        self._ahead: Future[Share] | None = None  # the next step's answers
        self._loaded_step: int | None = None  # whose weights the sampler has

    def of_step(self, number: int, records: Sequence[int]) -> list[Rollout]:
        with self._supervisor.busy("sampling"):
            if self._ahead is not None:
                share, self._ahead = self._ahead.result(), None
                return self.collector.share(share)
            self._load_weights(number - 1)
            share = self.collector.sample(number, records, number - 1)
            if not self._launch.job.recipe.generation.ahead:
                self._release()
            return self.collector.share(share)

    def begin_ahead(self, number: int, records: Sequence[int]) -> None:
        """Sample for step `number` while the step before it trains, with the weights that it starts from."""
        with self._supervisor.busy("sampling"):
            self._load_weights(number - 2)
        self._ahead = _in_background(partial(self.collector.sample, number, records, number - 2))

    def held_out(self, step: int, temperature: float) -> list[Rollout]:
        """One answer to each held-out prompt, by the weights that the engine has now."""
        launch, run, rollouts = self._launch, self._launch.job.recipe, list[Rollout]()
        assert launch.data.eval is not None
        records = range(num_evaluated(launch.data.eval, run.eval))
        stop_poll = StopPoll(launch.engine.world, self._supervisor)
        with self._supervisor.busy("sampling"):
            self.idle_sampler().load_weights(step)
            for first in records[:: self.answers_per_step]:  # No more at once than a step has room for.
                some = records[first : first + self.answers_per_step]
                share = self.collector.sample(step, some, step, True, num_answers=1, temperature=temperature)
                rollouts += [replace(x, group=first + x.group) for x in self.collector.share(share)]
                stop_poll.beat()
                if stop_poll.signal is not None:
                    raise Stopped(stop_poll.signal)
            self._release()
        if launch.samples is not None and launch.engine.world.rank == 0:
            RolloutStore(launch.folder).write(step, rollouts, held_out=True)
        return rollouts

    @property
    def answers_per_step(self) -> int:
        run = self._launch.job.recipe
        return run.train.global_batch_size * run.objective.group_size

    def idle_sampler(self) -> Sampler:
        """For other weights than a step's, such as their average."""
        if self._ahead is not None:
            # Another rank may be sampling from the same files. After a failure, no reward can be called.
            gather_or_raise(self._launch.engine.world, [], self._ahead.result().error)
        self._loaded_step = None
        return self._sampler

    def close(self) -> None:
        self._sampler.close()
        self.collector.close()

    def _load_weights(self, step: int) -> None:
        if step != self._loaded_step:
            self._sampler.load_weights(step)
            self._loaded_step = step

    def _release(self) -> None:
        self._sampler.release()
        self._loaded_step = None


def _in_background(sample: Callable[[], Share]) -> Future[Share]:
    """`sample` does not raise. A pool's thread would keep a failed launch from ending."""
    future: Future[Share] = Future()
    threading.Thread(target=lambda: future.set_result(sample()), name="sampling", daemon=True).start()
    return future
