"""The sampler that asks a stock vLLM server.

    load_weights   all ranks stream their tensors, and each sampling rank writes them to a folder
    sample         has the server load that folder unless it already has, and asks for all groups at once

A restarted server has its first weights again, and says nothing. So a request names its adapter, which such
a server does not know, and each answer must carry the label of the whole weights that were sent.
"""

import asyncio
import secrets
import shlex
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hyperlaunch.config.job import Job
from hyperlaunch.data.load import Data
from hyperlaunch.engine.engine import Engine
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.cluster import server as command
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.lora import adapters
from hyperlaunch.sampling.end_tokens import end_tokens
from hyperlaunch.sampling.sampler import Answer, Request, Sampler
from hyperlaunch.sampling.vllm import protocol
from hyperlaunch.sampling.vllm.connection import Connection, Refused, Unavailable
from hyperlaunch.sampling.vllm.served import Served, Version
from hyperlaunch.sampling.vllm.weights_folder import WeightsFolder
from hyperlaunch.sampling.weights import PolicyWeights

MAX_IN_FLIGHT = 512  # Each holds a connection, and a process often has only 1,024 descriptors.


class ServerSampler(Sampler):
    """Making one is collective, and does not reach the server yet."""

    def __init__(
        self, job: Job, model: BuiltModel, engine: Engine, data: Data, supervisor: Supervisor
    ) -> None:
        run, world = job.recipe, engine.world
        self._config, self._dtype = model.hub_config or {}, engine.dtype
        self._processor = data.gallery.spec if data.gallery is not None else None
        self._end_tokens = end_tokens(run.data, model)
        self._weights = PolicyWeights(model, engine)
        self._sends_adapters = (
            command.may_send_adapters(run) and self._weights.trains_only_factors and _vllm_adapts(job, model)
        )
        is_published = command.has_published_shape(run) and run.checkpoint.init_from is None
        self._sends_whole = not (self._sends_adapters and self._weights.is_plain_adapter and is_published)

        hosts, tokens = zip(*world.gather([socket.gethostname(), secrets.token_hex(4)]), strict=True)
        self.ranks = sorted(set(map(hosts.index, hosts))) if run.generation.address.is_on_each_node else [0]
        self._samples = world.rank in self.ranks
        # A launch that goes back to a checkpoint may reach other weights at the same step.
        self._launch = f"{command.run_label(run)}-{tokens[0]}"
        self._folder = WeightsFolder(command.weights_folder(run), self._launch, world.rank)
        self._num_loads = 0
        self._version = Version(None, None)
        self._write_error: HyperlaunchError | None = None

        environment = command.serve_environment(run, not self._sends_whole and self._processor is None)
        variables = [f"{name}={value}" for name, value in environment.items()]
        line = shlex.join([*variables, *command.serve_command(run, self._folder.path)])
        self._server = Connection(run.generation, supervisor, f"This starts a server for the run: {line}")
        is_prequantized = bool(model.pretrained and model.pretrained.files.quantized)
        self._may_start_server = is_prequantized or not command.has_published_shape(run)
        self._served = Served(self._server, self._folder, command.run_label(run), is_prequantized)

    def load_weights(self, step: int) -> None:
        self._num_loads += 1
        name = f"{self._launch}-{self._num_loads}-step{step}"
        whole = self._version.whole if self._sends_adapters else None  # An adapter's base is sent once.
        if self._samples:
            self._folder.remove(but=whole)
        if self._sends_whole and whole is None:
            whole = f"{name}-whole"
            tensors = self._weights.stored(self._dtype, everything=True, merged=not self._sends_adapters)
            self._write(self._folder.write_whole, whole, tensors, self._config)
            deque(tensors, maxlen=0)  # Each rank takes part to the end, also after a full disk.
        if self._sends_adapters:
            self._write(self._folder.write_adapter, name, *self._weights.adapter(self._dtype))
        self._version = Version(whole, name if self._sends_adapters else None)

    def sample(self, requests: Sequence[Request]) -> list[list[Answer]]:
        if self._write_error is not None:
            raise self._write_error
        answers: dict[int, list[Answer]] = {}
        self._server.run(lambda: self._attempt(requests, answers))
        return [answers[index] for index in range(len(requests))]

    def close(self) -> None:
        self._server.is_closed = True
        if self._samples:  # Weights stay if the user has yet to start a server from them.
            is_wanted = self._may_start_server and self._served.loaded is None
            self._folder.remove(but=self._version.whole if is_wanted else None)

    def _write(self, write: Callable[..., None], *arguments: Any) -> None:
        """An error waits for `sample`, from where it reaches all ranks."""
        if self._samples and self._write_error is None:
            try:
                write(*arguments)
            except HyperlaunchError as error:
                self._write_error = error

    async def _attempt(self, requests: Sequence[Request], answers: dict[int, list[Answer]]) -> None:
        """Add those that are missing. If one has to be asked again, the others still finish."""
        model = await self._served.hold(self._version)
        if any(request.temperature not in (0, 1) for request in requests):
            await self._check_logprobs(model)
        slots, troubles = asyncio.Semaphore(MAX_IN_FLIGHT), []

        async def answer(index: int) -> None:
            try:
                async with slots:
                    answers[index] = await self._ask(requests[index], model)
                self._server.note_progress()
            except Unavailable as trouble:
                troubles.append(trouble)

        try:
            async with asyncio.TaskGroup() as tasks:
                for index in range(len(requests)):
                    if index not in answers:
                        tasks.create_task(answer(index))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if troubles:
            raise troubles[0]

    async def _ask(self, request: Request, model: str) -> list[Answer]:
        choices = await self._choices(request, model)
        for answer, reason, prompt_ids, versions in choices:
            if reason not in ("stop", "length"):
                raise Unavailable(f"has ended an answer early ({reason})")
            self._served.check_sampled_by(self._version, versions)
            if prompt_ids != list(request.prompt_ids):
                raise self._server.error(
                    f"makes {len(prompt_ids)} tokens of a prompt that has {len(request.prompt_ids)} in the "
                    "run, or other ones. Give it the run's model, and its data.processor_args."
                )
            if answer.is_cut_off and len(answer.ids) < request.max_tokens:
                raise self._server.error(
                    f"cuts answers off after {len(answer.ids)} tokens, and the run asks for "
                    f"{request.max_tokens}. Raise its --max-model-len, or its limit of new tokens."
                )
            if not answer.is_cut_off and (not answer.ids or answer.ids[-1] not in self._end_tokens):
                raise self._server.error("ends answers at other tokens than the run does.")
        num_copies = 1 if request.temperature else request.num_answers
        return [choice.answer for choice in choices] * num_copies

    async def _choices(self, request: Request, model: str, **options: Any) -> list[protocol.Choice]:
        salt = self._version.adapter or self._version.whole or ""
        route, body = await asyncio.to_thread(  # Pictures take a while.
            protocol.encode, request, model, salt, self._end_tokens, self._processor
        )
        try:
            response = await self._server.call(route, body | options)
        except Refused as refusal:
            if refusal.status == 404 and not await self._served.lists(model):
                raise Unavailable("has been restarted") from None
            raise
        with suppress(KeyError, TypeError, ValueError):
            choices = protocol.decode(route, response)
            if len(choices) == (request.num_answers if request.temperature else 1):
                return choices
        raise self._server.error(f"answers {route} otherwise than vLLM {command.VERSION} does.")

    async def _check_logprobs(self, model: str) -> None:
        """By default they are the model's own. If they are those of the draw, top_k=1 makes a token sure."""
        probe = Request(prompt_ids=[0], num_answers=1, max_tokens=1, temperature=1.0, seed=0)
        (choice,) = await self._choices(probe, model, top_k=1)
        if not choice.answer.ids:
            raise Unavailable(f"has ended an answer early ({choice.finish_reason})")
        if choice.answer.logprobs != [0.0]:
            raise self._server.error(
                "gives log-probabilities without the temperature. Start it with "
                "--logprobs-mode=processed_logprobs, or use generation.temperature=1."
            )


def _vllm_adapts(job: Job, model: BuiltModel) -> bool:
    """It loads adapters of a tower, an embedding or the output layer, and then leaves them out."""
    is_in_blocks = all(any(map(str.isdigit, name.split("."))) for name in adapters(model.module))
    return is_in_blocks and not job.recipe.model.train_vision
