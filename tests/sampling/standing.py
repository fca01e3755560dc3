"""An engine with its sampler, outside of a run, and the plain model to hold them to."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.nn.logits import logits_in
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.sampling.build import build_sampler
from hyperlaunch.sampling.sampler import Request
from hyperlaunch.tasks.build import build_task
from hyperlaunch.train.setup import initial_weights, load_model_and_data, start_engine
from tests.train.runs import job_of


@dataclass
class Standing:
    job: Job
    model: object
    engine: object
    data: object

    @classmethod
    def of(cls, run, world=None, checkpoint=None):
        job, world = job_of(run), world or World(torch.device("cpu"), 60)
        task = build_task(job.task)
        model, data = load_model_and_data(job, task, world)
        saved = checkpoint and open_weights(checkpoint)
        model = initial_weights(job, model, data, saved, bool(saved), world).model
        return cls(job, model, start_engine(job, task, model, data, world), data)

    def sampler(self, supervisor=None, **generation):
        job = self.job.with_sections(generation=replace(self.job.recipe.generation, **generation))
        sampler = build_sampler(job, self.model, self.engine, self.data, supervisor or Supervisor())
        sampler.load_weights(0)
        return sampler


def some_requests(lengths=(5, 1, 11, 5), max_tokens=(7, 9, 4, 7), temperature=0.7, vocab_size=33):
    """Their limits differ, so that rows leave the batch."""
    tokens = np.random.default_rng(0).integers(1, vocab_size, (len(lengths), max(lengths)))
    return [
        Request(row[:length].tolist(), 3, limit, temperature, seed)
        for seed, (row, length, limit) in enumerate(zip(tokens, lengths, max_tokens, strict=True))
    ]


@torch.no_grad()
def assert_are_answers_of(model, requests, groups, tolerance=1e-4, arguments=lambda request, length: {}):
    """Each log-probability is the one that the plain model gives for that answer alone."""
    for request, answers in zip(requests, groups, strict=True):
        assert len(answers) == request.num_answers
        for answer in answers:
            assert len(answer.ids) == request.max_tokens or not answer.is_cut_off
            tokens = torch.tensor([[*request.prompt_ids, *answer.ids[:-1]]])
            output = model(tokens, **arguments(request, tokens.shape[1]))
            logits = logits_in(model, output, tokens.shape)[0, len(request.prompt_ids) - 1 :]
            logprobs = (logits / (request.temperature or 1)).log_softmax(-1)
            expected = logprobs[range(len(logits)), answer.ids]
            torch.testing.assert_close(torch.tensor(answer.logprobs), expected, rtol=0, atol=tolerance)
            assert request.temperature or answer.ids == logits.argmax(-1).tolist()


def ids_of(groups):
    return [[answer.ids for answer in answers] for answers in groups]
