"""Choose among the configs of a library's Triton kernel without timing them all: no time is real here."""

import math
import os


def install(autotuner):
    tuner = autotuner.Autotuner
    prune, bench = tuner.prune_configs, tuner._bench

    def begin(self, kwargs):
        self.has_one_that_fits = False
        return prune(self, kwargs)

    def first_that_fits(self, *args, config, **meta):
        """That one is compiled and timed as on a card, with the memory that timing takes."""
        times = [math.inf] * 3 if self.has_one_that_fits else bench(self, *args, config=config, **meta)
        self.has_one_that_fits |= math.isfinite(times[0])
        return times

    def largest(self, *args, config, **meta):
        """The interpreter's time goes by the number of blocks."""
        return [1 / math.prod(config.kwargs.values())] * 3

    tuner.prune_configs = begin
    tuner._bench = largest if os.environ.get("STAND_IN_VALUES") else first_that_fits
