"""Predict each next token of text and chats."""

from functools import partial
from typing import TYPE_CHECKING

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.tasks.task import BaseTask

if TYPE_CHECKING:
    from hyperlaunch.objectives.terms import Objective


class NextToken(BaseTask):
    takes_pictures = True

    def __init__(self, config: ObjectiveConfig) -> None:
        self._config = config

    def objective(self, seq_len: int) -> "Objective":
        from hyperlaunch.objectives.next_token import NEXT_TOKEN, next_token
        from hyperlaunch.objectives.terms import Objective

        if self._config == ObjectiveConfig():
            return NEXT_TOKEN
        return Objective(partial(next_token, self._config), reads=self._config.aux_losses)
