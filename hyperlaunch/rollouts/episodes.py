"""Answers as they grow. With an environment, the model and the environment take turns.

    prompt | turn <end> | replies, generation prompt | turn <end> | ...
             sampled      written by the template      sampled

Only the template's text is tokenized. What the model sampled stays the ids that it was.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hyperlaunch.data.chat.template import Message
from hyperlaunch.data.prompts import Prompt
from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.rollouts.answers import AnswerReader
from hyperlaunch.rollouts.environment import Environment
from hyperlaunch.rollouts.hosted import ToolResult
from hyperlaunch.rollouts.worker import Call
from hyperlaunch.sampling.sampler import Answer

log = logging.getLogger(__name__)


@dataclass
class Episode:
    """One answer to a prompt, of one turn or of several."""

    prompt: Prompt
    number: int  # among those of this rank's share
    seed: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # after those of the prompt, if that is a chat
    num_turns: int = 0
    num_tool_errors: int = 0
    is_cut_off: bool = False

    def add_turn(self, answer: Answer, reader: AnswerReader) -> None:
        if not isinstance(self.prompt.content, str):
            context, tools = [*self.prompt.ids, *self.ids], self.prompt.variables.get("tools")
            self.messages.append(reader.message(context, answer.ids, tools))
        self.ids += answer.ids
        self.logprobs += answer.logprobs
        self.num_turns, self.is_cut_off = self.num_turns + 1, answer.is_cut_off


@dataclass(frozen=True)
class Conversations:
    """The environment's side. `run` makes calls in the worker."""

    environment: Environment
    arguments: dict[str, Any]
    tokenizer: Tokenizer
    run: Callable[[Sequence[Call]], list[Any]]
    _tools_that_raised: set[str] = field(default_factory=set)

    def begin(self, episodes: Sequence[Episode], column_names: Sequence[str]) -> None:
        calls = [Call(f"The environment {self.environment.target}", "end_conversations")]
        for each in episodes:
            columns = dict.fromkeys(column_names) | each.prompt.columns | {"prompt": each.prompt.content}
            call = self._call(each, "begin")
            calls.append(
                call._replace(arguments=(self.environment.target, self.arguments, each.number, columns))
            )
        self.run(calls)

    def rewards(self, episodes: Sequence[Episode]) -> list[float | None]:
        return self.run([self._call(each, "get_reward") for each in episodes])

    def answer(self, episodes: Sequence[Episode], max_turns: int, max_tokens: int) -> list[Episode]:
        """Let the environment answer each one's last turn. Returns those in which the model goes on.

        It also sees a turn after which none may follow, since its reward may depend on that.
        """
        whole = [each for each in episodes if not each.is_cut_off]
        pending = [self._replies_to(each) for each in whole]
        results = iter(self.run([x for replies in pending for x in replies if isinstance(x, Call)]))
        going_on = []
        for episode, asked in zip(whole, pending, strict=True):
            replies = self._as_messages(episode, [next(results) if isinstance(x, Call) else x for x in asked])
            if not replies:
                continue
            between = self._tokens_between(episode, replies) if episode.num_turns < max_turns else None
            if between is None or len(episode.ids) + len(between) >= max_tokens:
                episode.is_cut_off = between is not None
                continue
            episode.messages += replies
            episode.ids += between
            episode.logprobs += [None] * len(between)
            going_on.append(episode)
        return going_on

    def _tool_calls(self, episode: Episode) -> list[dict[str, Any]]:
        """Those of the last turn that the environment's tools answer."""
        return episode.messages[-1].get("tool_calls", []) if self.environment.tools else []

    def _replies_to(self, episode: Episode) -> list[Call | ToolResult]:
        """A call that the model got wrong has its result at once."""
        replies: list[Call | ToolResult] = []
        for call in self._tool_calls(episode):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if mistake := self.environment.mistake_in(name, arguments):
                replies.append(ToolResult.error(mistake))
            else:
                replies.append(self._call(episode, "use_tool", name, arguments))
        if not replies and self.environment.replies:
            replies.append(self._call(episode, "reply", [*episode.prompt.content, *episode.messages]))
        return replies

    def _as_messages(self, episode: Episode, results: list[Any]) -> list[Message]:
        if not (calls := self._tool_calls(episode)):
            return results[0] if results else []
        messages: list[Message] = []
        for call, result in zip(calls, results, strict=True):
            name = call["function"]["name"]
            messages.append(
                {"role": "tool", "name": name, "tool_call_id": call["id"], "content": result.text}
            )
            episode.num_tool_errors += result.is_error
            if result.raised and name not in self._tools_that_raised:
                self._tools_that_raised.add(name)
                log.warning(
                    f"{episode.prompt.place}: the tool {name} {result.raised} The model gets such an error "
                    "as the call's result, and tool_errors in metrics.jsonl counts them."
                )
        return messages

    def _tokens_between(self, episode: Episode, replies: list[Message]) -> list[int]:
        tokenizer, variables = self.tokenizer, episode.prompt.variables
        chat = tokenizer.chat(with_tools="tools" in variables)
        try:
            text = chat.after_turn(episode.messages[-1], replies, variables)
        except BadRecord as error:
            raise InputError(
                f"{episode.prompt.place}: the reply of {self.environment.target} cannot be written: {error}"
            ) from None
        # The text is tokenized as it would be behind the end of a turn. Some tokenizers treat a start apart.
        return next(tokenizer.encode([chat.writer.end_of_turn + text]))[1:].tolist()

    def _call(self, episode: Episode, method: str, *arguments: Any) -> Call:
        subject = f"{episode.prompt.place}: the environment {self.environment.target}"
        seed = episode.seed + episode.num_turns
        return Call(subject, method, (episode.number, *arguments), seed)
