"""A collector in one process, with a sampler that says what it is told to."""

import json
import secrets
import textwrap
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.rollouts.collector import Collector
from hyperlaunch.rollouts.setup import load_prompts
from hyperlaunch.sampling.sampler import Answer, Sampler
from tests.data.making import make_run

ALONE = SimpleNamespace(rank=0, device="cpu", gather=lambda value: [json.loads(json.dumps(value))])


class Scripted(Sampler):
    """`say` takes a request and the number of an answer, and gives ids."""

    def __init__(self, say, ranks=(0,)):
        self.say, self.ranks, self.requests = say, ranks, []

    def load_weights(self, step):
        pass

    def sample(self, requests):
        self.requests += requests
        return [[self._answer(each, n) for n in range(each.num_answers)] for each in requests]

    def _answer(self, request, number):
        ids = list(self.say(request, number))
        kept = ids[: request.max_tokens]
        return Answer(kept, [-0.5] * len(kept), len(kept) < len(ids))


class Collecting(Collector):
    def collect(self, *arguments, **options):
        return self.share(self.sample(*arguments, **options))


def write_module(folder, source):
    """Returns its name, which no other test has imported."""
    name = f"own_{secrets.token_hex(4)}"
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    return name


def make_job(file, max_tokens=16, objective=None, **keys):
    keys_of_objective = {"kind": "grpo", "group_size": 2, **(objective or {})}
    run = replace(
        make_run(file, **keys),
        objective=ObjectiveConfig(**keys_of_objective),
        generation=GenerationConfig(max_tokens=max_tokens),
    )
    return Job(replace(run, search_path=(str(file.parent),)))


def load(job, pretrained_dir=None):
    run = job.recipe
    return load_prompts(job.data, run.objective, run.generation.max_tokens, pretrained_dir, None)


@contextmanager
def collecting(job, sampler, world=ALONE):
    with closing(Collecting(job, load(job), None, sampler, world, Supervisor())) as collector:
        yield collector
