"""The shapes of the pretrained models that the built-in recipes name, so that their plans need no hub."""

from dataclasses import replace

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.hub.model_files import local_model
from hyperlaunch.tasks.pictures import why_no_pictures

# A hub id, and the overrides that give its shape.
_SHAPES = {
    "meta-llama/Llama-3.1-8B-Instruct": ["model=llama8b"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["model=smollm2_135m", "model.padding_idx=2"],
    "Qwen/Qwen3-4B": ["model=qwen3_4b"],
    "Qwen/Qwen3.5-4B": ["model=qwen3_5_4b"],
    "Qwen/Qwen3.5-35B-A3B": ["model=qwen3_5_35b_a3b"],
    "google/gemma-4-E4B-it": ["model=gemma4_e4b"],
    "openai/gpt-oss-20b": ["model=gpt_oss_20b"],
}
# Their shapes leave the tower out.
_TAKE_PICTURES = ("Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-35B-A3B", "google/gemma-4-E4B-it")


def with_known_shape(job: Job) -> Job:
    """A revision, a class of the user's or a folder of the same name may be another model, and is read."""
    model = job.recipe.model
    if model.pretrained not in _SHAPES or model.revision or model.target or model.args:
        return job
    # How many rows added tokens need depends on the model's own tokenizer.
    if local_model(model.pretrained, None) or job.recipe.data.add_tokens:
        return job
    if model.pretrained in _TAKE_PICTURES and (
        model.train_vision or not why_no_pictures(job, downloads_data=False)
    ):
        return job
    shape = compose(_SHAPES[model.pretrained]).model
    return job.with_sections(model=replace(shape, freeze=model.freeze, quantize=model.quantize))
