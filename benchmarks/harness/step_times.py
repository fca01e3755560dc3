"""What the ranks of `plan_accuracy` do: observe each layout, and time its steps."""

import statistics
import time

from tests.observed import Training


def observe_and_time(world, layouts, num_rounds):
    trainings = [Training(world, overrides) for overrides in layouts]
    seen = [training.traffic_and_peak() for training in trainings]
    return seen, median_seconds(world, trainings, num_rounds)


def median_seconds(world, trainings, num_rounds):
    """Rounds go through all the trainings in turn, so that a slow spell of the machine meets them alike."""
    samples = [[] for _ in trainings]
    for _ in range(num_rounds):
        for training, seconds in zip(trainings, samples, strict=True):
            world.gather(None)
            started = time.perf_counter()
            training()
            seconds.append(max(world.gather(time.perf_counter() - started)))
    return [statistics.median(seconds) for seconds in samples]
