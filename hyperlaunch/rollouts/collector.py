"""From a step's prompts to the same scored answers on every rank.

Each sampling rank takes whole groups: it samples them, lets the environment answer, and scores them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperlaunch.config.job import Job
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.load import Data
from hyperlaunch.data.prompts import Prompt, PromptSamples
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.rollouts.answers import AnswerReader
from hyperlaunch.rollouts.environment import Environment
from hyperlaunch.rollouts.episodes import Conversations, Episode
from hyperlaunch.rollouts.hosted import Hosted, Scores
from hyperlaunch.rollouts.rewards import REWARD_MODEL, Reward, rewards_of, weighted_sum
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.rollouts.setup import reward_model_folder
from hyperlaunch.rollouts.worker import Call, Worker
from hyperlaunch.sampling.outcomes import gather_or_raise
from hyperlaunch.sampling.sampler import Request, Sampler

if TYPE_CHECKING:
    from hyperlaunch.distributed.world import World


@dataclass(frozen=True)
class Share:
    """One rank's rollouts, or what went wrong."""

    rollouts: Sequence[Rollout] = ()
    error: Exception | Stopped | None = None


@dataclass(frozen=True)
class _Group:
    number: int
    record: int
    prompt: Prompt
    seed: int
    episodes: list[Episode]


class Collector:
    def __init__(
        self,
        job: Job,
        data: Data,
        pretrained_dir: Path | None,
        sampler: Sampler,
        world: "World",
        supervisor: Supervisor,
    ) -> None:
        self._run, self._data, self._sampler, self._world = job.recipe, data, sampler, world
        self._beat, config = supervisor.beat, job.recipe.objective
        self._tokenizer = load_tokenizer(find_tokenizer(job.recipe.data, pretrained_dir))
        self._reader, self._rewards = AnswerReader(self._tokenizer), rewards_of(config)
        self._conversations: Conversations | None = None
        if environment := Environment.of(config, job.recipe.search_path):
            arguments = dict(config.environment_args)
            self._conversations = Conversations(environment, arguments, self._tokenizer, self._call)
        self._worker: Worker | None = None
        if world.rank in sampler.ranks and (self._rewards or environment):
            self._worker = Worker(Hosted(job.recipe.search_path), self._beat)
        self._has_loaded = False
        self.last_step = job.recipe.train.steps or 0

    def sample(
        self,
        step: int,
        records: Sequence[int],
        weights_of_step: int,
        held_out: bool = False,
        num_answers: int | None = None,
        temperature: float | None = None,
    ) -> Share:
        """This rank's groups. It speaks to no other rank and does not raise, so it may run in a thread.

        Group g answers the prompt `records[g]`. Evaluations draw the same random numbers at every step.
        """
        samples, ranks = self._data.eval if held_out else self._data.train, list(self._sampler.ranks)
        assert isinstance(samples, PromptSamples)
        if self._world.rank not in ranks:
            return Share()
        num_answers = num_answers or self._run.objective.group_size
        try:
            groups: list[_Group] = []
            for number in range(ranks.index(self._world.rank), len(records), len(ranks)):
                record, first = records[number], len(groups) * num_answers
                seed = _seed(self._run.run.seed, *(("held out", record) if held_out else (step, number)))
                prompt = samples.prompt(record)
                episodes = [Episode(prompt, first + n, _seed(seed, n)) for n in range(num_answers)]
                groups.append(_Group(number, record, prompt, seed, episodes))
            if not groups:
                return Share()
            self._load()
            self._answer(groups, samples.column_names, temperature)
            state = {"global_step": step if held_out else step - 1, "max_steps": self.last_step}
            return Share(self._score(groups, samples.column_names, state, weights_of_step))
        except (Exception, Stopped) as error:
            return Share(error=error)

    def share(self, share: Share) -> list[Rollout]:
        """All ranks' rollouts, by group. If any has failed, all raise. Collective."""
        rows = [vars(rollout) for rollout in share.rollouts]
        found = gather_or_raise(self._world, rows, share.error)
        return sorted((Rollout(**row) for row in found), key=lambda x: x.group)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _call(self, calls: Sequence[Call]) -> list[Any]:
        if self._worker is None:
            return []
        return self._worker.run(calls, self._run.objective.reward_timeout_s, "objective.reward_timeout_s")

    def _load(self) -> None:
        """Imports and weights may take longer than a call."""
        if self._worker is None or self._has_loaded:
            return
        config, device = self._run.objective, str(self._world.device)
        named = [("objective.rewards", target) for target in config.rewards]
        named += [("objective.environment", config.environment)] if config.environment else []
        calls = [Call(f"The import of {target}", "load", (key, target)) for key, target in named]
        for key, folder in reward_model_folder(config).items():
            subject = f"{key}={config.reward_model}"
            calls.append(Call(subject, "load_reward_model", (REWARD_MODEL, str(folder), device)))
        self._worker.run(calls, max(self._run.launch.timeout_s, config.reward_timeout_s), "launch.timeout_s")
        self._has_loaded = True

    def _answer(self, groups: list[_Group], column_names: list[str], temperature: float | None) -> None:
        most, conversations = self._run.generation.max_tokens, self._conversations
        temperature = self._run.generation.temperature if temperature is None else temperature
        episodes = [episode for group in groups for episode in group.episodes]
        if conversations:
            conversations.begin(episodes, column_names)
        requests = [
            Request(
                group.prompt.ids, len(group.episodes), most, temperature, group.seed, group.prompt.pictures
            )
            for group in groups
        ]
        while episodes:
            answers = [answer for own in self._sampler.sample(requests) for answer in own]
            self._beat()
            for episode, answer in zip(episodes, answers, strict=True):
                episode.add_turn(answer, self._reader)
            max_turns = self._run.objective.max_turns
            episodes = conversations.answer(episodes, max_turns, most) if conversations else []
            requests = [_next_turn(episode, most, temperature) for episode in episodes]

    def _score(
        self, groups: list[_Group], column_names: list[str], state: dict[str, int], weights_of_step: int
    ) -> list[Rollout]:
        weights = {reward.name: reward.weight for reward in self._rewards}
        of_environment: list[dict[str, float | None]] = []
        if self._conversations and (name := self._conversations.environment.reward_name):
            episodes = [episode for group in groups for episode in group.episodes]
            of_environment = [{name: value} for value in self._conversations.rewards(episodes)]
            weights[name] = 1.0
        calls = [self._ask(x, group, column_names, state) for group in groups for x in self._rewards]
        results, rollouts = iter(self._call(calls)), []
        for group in groups:
            scores: dict[str, Scores] = {reward.name: next(results) for reward in self._rewards}
            metrics = {name: value for each in scores.values() for name, value in each.metrics.items()}
            logged = {name: values for each in scores.values() for name, values in each.logged.items()}
            prompt = self._tokenizer.decode(_without_pictures(group.prompt))
            for index, episode in enumerate(group.episodes):
                rewards = {name: each.values[index] for name, each in scores.items()}
                rewards |= of_environment[episode.number] if of_environment else {}
                rollout = Rollout(
                    group=group.number,
                    record=group.record,
                    prompt_ids=group.prompt.ids,
                    completion_ids=episode.ids,
                    logprobs=episode.logprobs,
                    is_cut_off=episode.is_cut_off,
                    weights_of_step=weights_of_step,
                    prompt=prompt,
                    completion=self._tokenizer.decode(episode.ids),
                    reward=weighted_sum(rewards, weights),
                    rewards=rewards,
                    place=group.prompt.place,
                    num_turns=episode.num_turns,
                    num_tool_errors=episode.num_tool_errors,
                    logged={name: values[index] for name, values in logged.items()},
                    metrics=metrics,
                )
                rollouts.append(rollout)
        return rollouts

    def _ask(self, reward: Reward, group: _Group, column_names: list[str], state: dict[str, int]) -> Call:
        """TRL's arguments: a list of each, with an entry for each answer."""
        prompt, episodes = group.prompt, group.episodes
        given: dict[str, Any] = {name: [prompt.columns.get(name)] * len(episodes) for name in column_names}
        given |= reward.arguments
        given |= {
            "prompts": [prompt.content] * len(episodes),
            "completions": [each.messages or self._tokenizer.decode(each.ids) for each in episodes],
            "completion_ids": [each.ids for each in episodes],
            "trainer_state": state,
        }
        conversations = [each.number for each in episodes] if self._conversations else []
        subject = f"{prompt.place}: the reward {reward.target}"
        return Call(subject, "score", (reward.target, given, conversations), _seed(group.seed, reward.name))


def _next_turn(episode: Episode, max_tokens: int, temperature: float) -> Request:
    prompt, seed = episode.prompt, _seed(episode.seed, episode.num_turns)
    return Request(
        [*prompt.ids, *episode.ids], 1, max_tokens - len(episode.ids), temperature, seed, prompt.pictures
    )


def _without_pictures(prompt: Prompt) -> list[int]:
    return [token for token, picture in zip(prompt.ids, prompt.picture_numbers, strict=True) if picture < 0]


def _seed(*parts: object) -> int:
    """Servers take 63 bits, and a sampler may count on from it."""
    return int(digest_of(*parts)[:15], 16)
