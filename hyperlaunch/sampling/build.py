"""From the keys of `generation` to a sampler."""

import logging
from importlib.util import find_spec

from hyperlaunch.config.job import Job
from hyperlaunch.data.load import Data
from hyperlaunch.engine.engine import Engine
from hyperlaunch.errors import InputError
from hyperlaunch.launch.cluster.server import weights_folder
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.rewrites.rope import length_limits
from hyperlaunch.sampling.embedded import EmbeddedSampler
from hyperlaunch.sampling.end_tokens import end_tokens
from hyperlaunch.sampling.sampler import Sampler
from hyperlaunch.sampling.twin import has_cache

log = logging.getLogger(__name__)


def check_sampler(job: Job, model: BuiltModel) -> None:
    """Refuse a model whose answers could not be those of the model that trains. It needs no ranks."""
    seq_len = job.recipe.train.seq_len
    if limits := length_limits(model.module, seq_len):
        raise InputError(
            f"This model turns every position otherwise once a text has over {limits[0]} tokens, so its "
            f"answers cannot be sampled token by token. Use train.seq_len={limits[0]} or less."
        )
    if job.recipe.generation.server is not None:
        _check_server(job, model)
    elif model.tower and not has_cache(model):
        raise InputError(
            f"transformers has no standard cache for {type(model.module).__name__}, which sampling with "
            "pictures needs. Name another model in model.pretrained."
        )


def build_sampler(job: Job, model: BuiltModel, engine: Engine, data: Data, supervisor: Supervisor) -> Sampler:
    """Collective."""
    check_sampler(job, model)
    if job.recipe.generation.server is not None:
        from hyperlaunch.sampling.vllm.sampler import ServerSampler

        return ServerSampler(job, model, engine, data, supervisor)
    if not has_cache(model):
        has_class = model.shape is not None and model.hub_config is not None
        fix = " pip install 'hyperlaunch[transformers]' gives it one." if has_class else ""
        log.info(f"The model has no cache of transformers, so each sampled token runs its whole text.{fix}")
    return EmbeddedSampler(job, model, engine, end_tokens(job.recipe.data, model), supervisor)


def _check_server(job: Job, model: BuiltModel) -> None:
    if model.hub_config is None:
        raise InputError(
            "generation.server needs a model that vLLM can load, and this one has no config of transformers. "
            "Remove that key, and the run samples by itself."
        )
    if find_spec("aiohttp") is None:
        raise InputError("generation.server needs aiohttp. Run: pip install 'hyperlaunch[server]'")
    weights_folder(job.recipe)
