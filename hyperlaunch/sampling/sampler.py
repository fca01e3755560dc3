"""What a run asks of whatever samples its answers. Only token ids pass through here, never text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from hyperlaunch.data.pictures.gallery import Picture


@dataclass(frozen=True)
class Request:
    """Answers to one prompt, which is computed once for all of them."""

    prompt_ids: Sequence[int]
    num_answers: int
    max_tokens: int
    temperature: float  # 0 takes the likeliest token.
    seed: int  # The random numbers follow from it, and not from the requests beside this one.
    pictures: Sequence[Picture] = ()  # `prompt_ids` has their placeholders.


@dataclass(frozen=True)
class Answer:
    ids: list[int]  # with the end token, if it came
    logprobs: list[float]  # of each, at the request's temperature
    is_cut_off: bool


class Sampler(ABC):
    ranks: Sequence[int]
    """Those that may call `sample`."""

    @abstractmethod
    def load_weights(self, step: int) -> None:
        """Take the engine's weights, which are those after `step`. Collective."""

    @abstractmethod
    def sample(self, requests: Sequence[Request]) -> list[list[Answer]]:
        """The answers to each request. It speaks to no other rank."""

    def release(self) -> None:  # noqa: B027
        """Give memory back to the training step, until the next `load_weights`."""

    def close(self) -> None:  # noqa: B027
        """The launch ends, well or not. It speaks to no other rank."""
