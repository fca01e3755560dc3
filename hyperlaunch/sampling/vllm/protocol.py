"""A request as vLLM takes it, and its answers as the run takes them.

Text goes to /v1/completions. Only /inference/v1/generate takes token ids together with pictures.
"""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from hyperlaunch.data.pictures.processor import ProcessorSpec, load_processor
from hyperlaunch.sampling.sampler import Answer, Request

Body = dict[str, Any]
COMPLETIONS, GENERATE = "/v1/completions", "/inference/v1/generate"
# What a request leaves out, the server takes from the model's generation_config.json.
_WHOLE_DISTRIBUTION: Body = {
    "top_k": -1,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
}


class Choice(NamedTuple):
    answer: Answer
    finish_reason: str
    prompt_ids: list[int]  # as the model got them
    weight_versions: set[str]  # the labels of the weights that sampled its tokens


def encode(
    request: Request, model: str, salt: str, end_tokens: Sequence[int], processor: ProcessorSpec | None
) -> tuple[str, Body]:
    """The route and the body. Requests share cached prefixes only if they have the same `salt`."""
    sampling: Body = _WHOLE_DISTRIBUTION | {
        "n": request.num_answers if request.temperature else 1,  # It refuses several greedy answers.
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "seed": request.seed % 2**62,  # The answers count on from it.
        "logprobs": 0,
        "ignore_eos": True,  # The server's own end tokens may be others than the run's.
        "stop_token_ids": list(end_tokens),
    }
    if processor is not None:  # The trainer would take that token in an answer for a part of a picture.
        sampling["logit_bias"] = {str(load_processor(processor).feature_id): -100}
    body = {"model": model, "cache_salt": salt, "return_token_ids": True}
    ids = [int(token) for token in request.prompt_ids]
    if not request.pictures:
        options = {"return_tokens_as_token_ids": True, "return_weight_versions": True}
        return COMPLETIONS, body | sampling | options | {"prompt": ids}
    assert processor is not None
    sizes = [(picture.width, picture.height) for picture in request.pictures]
    images = (picture.image(processor.max_pixels) for picture in request.pictures)
    return GENERATE, body | {
        "token_ids": load_processor(processor).with_placeholders(ids, sizes),
        "content_parts": [{"type": "image_url", "url": _data_url(image)} for image in images],
        "sampling_params": sampling | {"detokenize": False},
    }


def decode(route: str, response: Body) -> list[Choice]:
    choices = []
    for choice in sorted(response["choices"], key=lambda each: each["index"]):
        reason, ids = choice["finish_reason"], choice["token_ids"] or []
        if route == COMPLETIONS:
            logprobs = choice["logprobs"]["token_logprobs"] if ids else []
        else:
            logprobs = [each["logprob"] for each in choice["logprobs"]["content"]] if ids else []
        answer = Answer(ids, [float(x) for _, x in zip(ids, logprobs, strict=True)], reason == "length")
        prompt_ids = (choice if route == COMPLETIONS else response)["prompt_token_ids"]
        versions = {span["version"] for span in choice.get("weight_versions") or ()}
        choices.append(Choice(answer, reason, prompt_ids, versions))
    return choices


def _data_url(image: Any) -> str:
    """The pixels that the trainer sees. The server might turn or flatten the file itself otherwise."""
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
