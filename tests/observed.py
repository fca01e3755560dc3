"""What real ranks do in a step, observed from outside. Nothing here reads a graph or an estimate."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.custom_loop import Step


class CountingTransport:
    """Counts each call that reaches the transport, and the bytes of the real tensors in it."""

    def __init__(self, inner):
        self.inner, self.traffic = inner, None
        self.connect, self.close = inner.connect, inner.close

    def count(self, kind, axis, tensors):
        if self.traffic is not None:
            count, size = self.traffic.get((kind, axis), (0, 0))
            self.traffic[kind, axis] = (count + 1, size + sum(x.nbytes for x in tensors))
        return tensors

    def collective(self, mesh, collective, likes, donated):
        start, names = (
            self.inner.collective(mesh, collective, likes, donated),
            (collective.kind, collective.axis),
        )

        def launch(tensors, *tables):
            if collective.kind != "all_gather":
                return start(self.count(*names, tensors), *tables)
            wait = start(tensors)
            return lambda: self.count(*names, wait())

        return launch

    def sender(self, mesh, message, likes):
        send = self.inner.sender(mesh, message, likes)
        return lambda tensors: send(self.count("send", "pp", tensors))

    def receiver(self, mesh, message, likes):
        post = self.inner.receiver(mesh, message, likes)

        def counted():
            wait = post()
            return lambda: self.count("recv", "pp", wait())

        return counted


class Training:
    """The step and the update of `hyperlaunch OVERRIDES`, on random tokens."""

    def __init__(self, world, overrides):
        if not isinstance(world.transport, CountingTransport):
            world._transport = CountingTransport(world.transport)
        job = Job(compose(overrides))
        run, model, self.world = job.recipe, model_of(job), world
        options = {"fill": model.fill, "parallel_plan": model.parallel_plan, "hardware": run.hardware}
        self.step = Step.build(model.module, run.pass_config, run.batch_shape(False), world, **options)
        self.optimizer = Optimizer(self.step, job.optimizer)
        self.batch = torch.randint(model.vocab_size, (2, len(self.step.rows), run.train.seq_len))
        self()

    def __call__(self):
        self.optimizer.update(self.step(*self.batch), 1e-4)

    def traffic_and_peak(self):
        """The peak is what lasts between steps, plus the highest sum of the allocator's events in one."""
        on_host = self.step.graph.target.config.offload.weights  # which lies outside torch's allocator
        lasting = [shard.tensor for shard in self.step.shards.values() if not on_host]
        lasting += self.optimizer.moments.on_device()
        self.world.transport.traffic = traffic = {}
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            self()
        self.world.transport.traffic = None
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in lasting}
        return traffic, sum(storages.values()) + max(itertools.accumulate(changes))


def observe(world, layouts):
    return [Training(world, overrides).traffic_and_peak() for overrides in layouts]
