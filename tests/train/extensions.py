"""What users write for `lr_schedule._target_` and `train.callbacks`."""

import random
from pathlib import Path

import numpy as np

from hyperlaunch import Callback


def halving(step, every):
    return 0.5 ** ((step - 1) // every)


def falling(step, num_steps):
    return 1 - step / (num_steps + 1)


def negative(step):
    return 3 - step


class Tally(Callback):
    def __init__(self, stop_at=None):
        self.stop_at, self.state = stop_at, {"total": 0.0, "evaluations": []}

    def after_step(self, number, result, lr):
        self.state["total"] += result.loss.item() + random.random()
        norm = self.training.weight("lm_head.weight").norm()
        self.training.log(total=self.state["total"], evaluations=len(self.state["evaluations"]), norm=norm)
        if number == self.stop_at and self.training.rank == self.training.world_size - 1:
            self.training.stop("the tally is full")

    def after_evaluation(self, number, row):
        self.state["evaluations"].append(np.float64(row["eval_loss"]))
        self.training.log(seen=len(self.state["evaluations"]))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class KeepsAPath(Callback):
    def state_dict(self):
        return {"where": Path("here")}


class Fails(Callback):
    def before_step(self, number):
        return 1 / (number - 2)


class LogsTheLoss(Callback):
    def after_step(self, number, result, lr):
        self.training.log(loss=0)
