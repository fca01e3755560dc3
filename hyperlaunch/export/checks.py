"""Load an export as its users will, and compare it with the run. Each check returns a line for the user."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.data.scored.backbone import Backbone
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.distributed.device import available_memory_bytes
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.export.auto_tokenizer import SAMPLE
from hyperlaunch.export.trained import TrainedWeights
from hyperlaunch.hub.model_files import weight_files
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.head import label_fields
from hyperlaunch.models.multimodal import is_multimodal, keep_text_model
from hyperlaunch.models.pretrained.adapter_config import ADAPTER_WEIGHTS
from hyperlaunch.models.pretrained.checkpoint_class import checkpoint_class, without_weights
from hyperlaunch.models.pretrained.tensors import TensorFiles
from hyperlaunch.models.pretrained.weights import HubWeights
from hyperlaunch.models.rewrites.timm_towers import without_timm_towers
from hyperlaunch.nn.logits import logits_in
from hyperlaunch.objectives.terms import Objective

_NUM_TOKENS = 128
_BYTES_FOR_A_PARAMETER = 7  # Four in fp32, and room for the files that are being read.
# By the type of the files: how far a token's loss may be from the run's, on average.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


def check_failed(problem: str, fix: str = "") -> HyperlaunchError:
    return HyperlaunchError(
        f"Nothing was exported: {problem}. {fix}To write it all the same, add --no-check."
    )


def sample_tokens(built: BuiltModel, tokenizer: Tokenizer | None, seq_len: int) -> Tensor:
    """[1, length]. It needs none of the run's data, and has some of the tokens that were new to the model."""
    new = list(dict.fromkeys([*built.trained_tokens, *built.added_tokens]))[-min(seq_len // 2, 16) :]
    text = next(tokenizer.encode([SAMPLE])).tolist() if tokenizer else list(SAMPLE.encode())
    tokens = [*(tokenizer.opening if tokenizer else ()), text[0], *new, *text[1:]]
    return torch.tensor([tokens[: min(seq_len + 1, _NUM_TOKENS)]]) % (built.vocab_size or 1)


def check_model(weights: TrainedWeights, folder: Path, tokens: Tensor, dtype: torch.dtype) -> list[str]:
    model_class, hub_config = checkpoint_class(weights.built), weights.built.hub_config
    with _loading(model_class.__name__):
        empty = without_weights(model_class, folder)
        num_parameters = empty.num_parameters()
        if is_multimodal(hub_config):
            keep_text_model(empty)
        HubWeights(folder, empty, is_multimodal(hub_config))
    lines = [f"Checked: {model_class.__name__} takes every tensor, and lacks none."]
    if not model_class.can_generate() and not weights.built.labels:
        return lines
    load = lambda: model_class.from_pretrained(folder, dtype=torch.float32)  # noqa: E731
    return [*lines, _compare(weights, load, model_class.__name__, num_parameters, tokens, dtype)]


def check_adapter(
    weights: TrainedWeights, base: Path | None, folder: Path, tokens: Tensor, dtype: torch.dtype
) -> list[str]:
    """`base` holds the weights that the adapter belongs to, if any folder does."""
    if find_spec("peft") is None:
        return ["Not checked: the adapter, since peft is not installed."]
    import peft

    built, model_class = weights.built, checkpoint_class(weights.built)
    loader = f"PEFT on {model_class.__name__}"
    if built.pretrained_dir is None:
        return ["Not checked: the adapter, since no pretrained model has its config."]

    def resized(model: Any) -> Any:
        if built.token_tensors and model.config.get_text_config().vocab_size != built.vocab_size:
            model.resize_token_embeddings(built.vocab_size, mean_resizing=False)
        return model

    with _loading(loader), torch.device("meta"):
        empty = resized(without_weights(model_class, built.pretrained_dir, **head_fields(built)))
        num_parameters, config = empty.num_parameters(), peft.PeftConfig.from_pretrained(str(folder))
        adapted = peft.get_peft_model(empty, config)
        wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    stored = TensorFiles("export", [folder / ADAPTER_WEIGHTS]).shapes
    shapes = {name: tuple(tensor.shape) for name, tensor in wanted.items()}
    shapes |= {name: tuple(x.shape) for name, x in adapted.state_dict().items() if name in stored}
    if different := shapes.items() ^ stored.items():
        raise check_failed(
            f"{loader} and the adapter disagree on {min(different)[0]}", "Export without --adapter. "
        )
    lines = [f"Checked: {loader} takes every tensor, and lacks none."]
    if base is None:
        return [*lines, "Not checked: the loss, since the adapter's base is not at hand."]

    def load() -> Any:
        model = resized(_in_fp32(model_class, base, head_fields(built)))
        return peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu")

    return [*lines, _compare(weights, load, loader, num_parameters, tokens, dtype)]


def head_fields(built: BuiltModel) -> dict[str, Any]:
    """What the base of an adapter must be loaded with. They are none for a language model."""
    if not built.labels:
        return {}
    return label_fields(built.labels) | {"pad_token_id": Backbone.of(built.hub_config or {}).padding}


def _in_fp32(model_class: Any, folder: Path, fields: dict[str, Any]) -> Any:
    """From quantized files, the library would compute in few bits too, or ask for a GPU."""
    files = TensorFiles("model.pretrained", weight_files(folder))
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": bool(fields)}
    if not files.quantized and not fields:
        return model_class.from_pretrained(folder, **options)
    config = without_weights(model_class, folder, **fields).config
    if fields:
        config.get_text_config().pad_token_id = fields["pad_token_id"]
    if not files.quantized:
        return model_class.from_pretrained(folder, config=config, **options)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    state = {name: files.whole(name) for name in files.stored_names}
    return model_class.from_pretrained(None, config=config, state_dict=state, **options)


def _compare(
    weights: TrainedWeights,
    load: Callable[[], Any],
    loader: str,
    num_parameters: int,
    tokens: Tensor,
    dtype: torch.dtype,
) -> str:
    """Both compute in fp32 on the CPU, one after the other."""
    needed, available = _BYTES_FOR_A_PARAMETER * num_parameters, available_memory_bytes(tokens.device, 1)
    if needed > available:
        return f"Not checked: the loss, which takes {needed / 2**30:.0f} GiB of free memory."
    return (_compare_scores if weights.built.labels else _compare_losses)(
        weights, load, loader, tokens, dtype
    )


def _compare_scores(
    weights: TrainedWeights, load: Callable[[], Any], loader: str, tokens: Tensor, dtype: torch.dtype
) -> str:
    """Of two texts. The export gets them in one batch, so its pad token is tried too."""
    backbone = Backbone.of(weights.built.hub_config or {})
    text = tokens[0][tokens[0] != (padding := backbone.padding or 0)][: backbone.most_tokens]
    texts, place = [text, text[: max(len(text) // 2, 1)]], 0 if backbone.is_encoder else -1
    batch = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=padding)
    with torch.no_grad():
        expected = torch.stack([_logits_of_run(weights, each[None])[0, place] for each in texts])
        with _loading(loader):
            found = load().eval()(input_ids=batch, attention_mask=(batch != padding).long()).logits.float()
    distance = (found - expected).abs().mean()
    scores = f"on a padded batch, the scores of {loader} differ from the run's by {distance:.2g} on average"
    if not distance <= _TOLERANCE[dtype] * expected.abs().mean().clamp(min=1):
        raise check_failed(scores, "" if dtype == torch.float32 else "--dtype fp32 rounds nothing. ")
    return f"Checked: {scores}."


def _compare_losses(
    weights: TrainedWeights, load: Callable[[], Any], loader: str, tokens: Tensor, dtype: torch.dtype
) -> str:
    inputs, labels = tokens[:, :-1], tokens[0, 1:]
    with torch.no_grad():
        expected = F.cross_entropy(_logits_of_run(weights, inputs)[0], labels, reduction="none")
        with _loading(loader):
            logits = load().eval()(input_ids=inputs, use_cache=False).logits
        found = F.cross_entropy(logits[0].float(), labels, reduction="none")
    losses = f"on a sample of {len(labels)} tokens, {loader} has the loss {found.mean():.4f}"
    losses += f" and the run's model {expected.mean():.4f}"
    if not (distance := (found - expected).abs().mean()) <= _TOLERANCE[dtype]:
        fix = "" if dtype == torch.float32 else "--dtype fp32 rounds nothing. "
        raise check_failed(f"{losses}, and a token's losses differ by {distance:.2g} on average", fix)
    return f"Checked: {losses}."


def _logits_of_run(weights: TrainedWeights, tokens: Tensor) -> Tensor:
    """From the module that trained, with nothing merged."""
    built = weights.built
    model_with_loss = Objective(lambda model, batch: model(batch["tokens"])).beside(built.module).eval()
    state = {}
    for name, tensor in model_with_loss.named_state().items():
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        if name in weights.saved.shapes:
            state[name] = weights.unmerged(name, dtype)
        else:
            state[name] = torch.empty(tensor.shape, dtype=dtype)
            built.fill(name, (0,) * tensor.dim(), state[name])
    return logits_in(built.module, model_with_loss.call(state, {"tokens": tokens}), tokens.shape).float()


@contextmanager
def quietly() -> Iterator[None]:
    """Without the libraries' progress bars and advice, which speak of a temporary folder."""
    from transformers import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()


@contextmanager
def _loading(loader: str) -> Iterator[None]:
    try:
        with quietly(), without_timm_towers():
            yield
    except Exception as error:  # the libraries raise no narrower type
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise check_failed(f"{loader} fails on it ({type(error).__name__}: {reason})") from error
