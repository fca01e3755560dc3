"""What a task that samples does before its first step. The launcher does it too, and so refuses early."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from hyperlaunch.config.job import DataSpec
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.corpus.prompt_passages import ReadPrompts
from hyperlaunch.data.load import Data, load_data
from hyperlaunch.data.prompts import PromptBuilder, PromptSamples
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import CONFIG, local_model, read_json, resolve_pretrained, weight_files
from hyperlaunch.hub.pins import pin_model
from hyperlaunch.rollouts.answers import AnswerReader
from hyperlaunch.rollouts.environment import Environment
from hyperlaunch.rollouts.rewards import check_reward_columns, import_reward, rewards_of

_KEY = "objective.reward_model"


def load_prompts(
    spec: DataSpec,
    objective: ObjectiveConfig,
    max_tokens: int,
    pretrained_dir: Path | None,
    vocab_size: int | None,
    show_progress: bool = False,
    training: bool = True,
) -> Data:
    """The run's prompts, if the rewards and the environment can be called on them."""
    _check_keys(spec, max_tokens, training)
    rewards = rewards_of(objective)
    functions = [import_reward(reward, spec.search_path) for reward in rewards[: len(objective.rewards)]]
    environment = Environment.of(objective, spec.search_path)
    if objective.kind == "grpo" and not rewards and not (environment and environment.reward_name):
        raise InputError(
            "objective=grpo needs a reward. Name a function, as in "
            "objective.rewards=[hyperlaunch.rewards.exact_match], or a model in objective.reward_model."
        )
    read = ReadPrompts(are_chats=environment is not None, tools=environment.tools if environment else ())
    builder = PromptBuilder.of(max_tokens, read)
    data = load_data(spec, pretrained_dir, vocab_size, show_progress, training, builder)
    if environment:
        _check_can_converse(spec, environment, pretrained_dir)
    for samples, source in ((data.train, "data.path"), (data.eval, "the held-out data")):
        if isinstance(samples, PromptSamples) and len(samples):
            for reward, function in zip(rewards, functions, strict=False):
                check_reward_columns(reward, function, samples.column_names, source, environment is not None)
            if environment:
                environment.check_columns(samples.column_names, source)
    return data


def _check_keys(spec: DataSpec, max_tokens: int, training: bool) -> None:
    config = spec.config
    if config.target is not None or (training and not config.path):
        raise InputError(
            'Sampling needs prompts from data.path. Name files of records such as {"prompt": "Hi"}'
            + (", in place of data._target_." if config.target else ".")
        )
    unused = ("text", "input_ids", "labels", "chosen", "rejected")
    config.fields.refuse_unused(unused, "records of prompts", "Name the prompt with data.fields.prompt")
    if max_tokens >= spec.seq_len:
        raise InputError(
            f"generation.max_tokens={max_tokens} leaves a prompt no room in train.seq_len={spec.seq_len}. "
            "Lower the one, or raise the other."
        )


def _check_can_converse(spec: DataSpec, environment: Environment, pretrained_dir: Path | None) -> None:
    tokenizer = load_tokenizer(find_tokenizer(spec.config, pretrained_dir))
    if not tokenizer.chat(with_tools=bool(environment.tools)).writer.end_of_turn:
        raise InputError(
            "objective.environment answers when the model ends its turn, and the chat template ends a turn "
            "with no token. Use a tokenizer and a template that have one."
        )
    if environment.tools:
        AnswerReader(tokenizer).check_reads_calls()


def pin_reward_model(config: ObjectiveConfig, earlier: ObjectiveConfig) -> ObjectiveConfig:
    """With the commit of a hub id. `earlier` is the checkpoint's."""
    name, asked = config.reward_model, config.reward_model_revision
    with _speaking_of_reward_model():
        if name is None or local_model(name, asked):
            return config
        stored = earlier.reward_model_revision if earlier.reward_model == name else None
        return replace(config, reward_model_revision=pin_model(_KEY, name, asked, stored))


def reward_model_folder(config: ObjectiveConfig, weights: bool = True) -> dict[str, Path]:
    """By its key, if there is one. It downloads what is missing."""
    name, revision = config.reward_model, config.reward_model_revision
    if name is None:
        return {}
    if find_spec("transformers") is None:
        raise InputError(f"{_KEY} needs transformers. Run: pip install 'hyperlaunch[transformers]'")
    with _speaking_of_reward_model():
        settings = read_json(resolve_pretrained(name, False, revision) / CONFIG)
        is_classifier = any("ForSequenceClassification" in x for x in settings.get("architectures") or ())
        if not is_classifier or settings.get("num_labels", len(settings.get("id2label", ()))) != 1:
            raise InputError(
                f"{_KEY}={name} is no model for sequence classification with one label. Name the export of a "
                "run with objective=reward, or another reward model."
            )
        folder = resolve_pretrained(name, weights, revision)
        if weights:
            weight_files(folder)
    return {_KEY: folder}


@contextmanager
def _speaking_of_reward_model() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        text = str(error).replace("model.pretrained", _KEY).replace("model.revision", f"{_KEY}_revision")
        raise InputError(text if _KEY in text else f"{_KEY}: {text}") from None
