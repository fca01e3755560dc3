"""A tiny random checkpoint of each family that takes pictures, with its tokenizer and its processor."""

import json
from typing import NamedTuple

import tokenizers
import torch
import transformers

from tests.tiny_families import with_random_weights

SPECIALS = [
    *("<pad>", "<bos>", "<end>", "<start>", "<image>", "<boi>", "<eoi>", "<|video|>", "<audio>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "[IMG]", "[IMG_BREAK]"),
    *("[IMG_END]", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<soft>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
ID = {token: 257 + index for index, token in enumerate(SPECIALS)}  # after the bytes and two line breaks

_TEXT = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_TEXT |= {"pad_token_id": ID["<pad>"], "bos_token_id": ID["<bos>"], "eos_token_id": ID["<end>"]}
_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT |= {"patch_size": 4, "image_size": 16}
_GEMMA = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
_QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
_QWEN_VIT |= {"out_hidden_size": 32, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_QWEN_IDS = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
_QWEN_IDS |= {"vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"]}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
_QWEN_IMAGES |= {"min_pixels": 128, "max_pixels": 1024}
_QWEN_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.25}}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_CROP = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
_LLAVA = {"text_config": _TEXT | {"model_type": "llama"}, "image_token_index": ID["<image>"]}
_LLAVA |= {"vision_config": _VIT | {"model_type": "clip_vision_model"}}
_CLASS_TOKEN = {
    "patch_size": 4,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}


class Family(NamedTuple):
    config: dict
    images: dict  # preprocessor_config.json
    processor: dict  # processor_config.json
    picture: str  # what the template writes
    tokens: dict | None = None  # by their names in the tokenizer's config


def _qwen(text, tower):
    config = {"text_config": _TEXT | {"rope_parameters": _MROPE} | text, "vision_config": tower} | _QWEN_IDS
    return Family(config, _QWEN_IMAGES, {}, _QWEN_PICTURE)


FAMILIES = {
    "idefics3": Family(
        {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT, "scale_factor": 2}
        | {"image_token_id": ID["<image>"], "pad_token_id": ID["<pad>"]},
        {"image_processor_type": "Idefics3ImageProcessor", **_TILES},
        {"image_seq_len": 4},
        "<image>",
    ),
    "llava": Family(
        _LLAVA, {"image_processor_type": "CLIPImageProcessor", **_CROP}, _CLASS_TOKEN, "<image>\n"
    ),
    "mistral3": Family(
        {"text_config": _TEXT | {"model_type": "mistral"}, "image_token_index": ID["[IMG]"]}
        | {"vision_config": _VIT | {"model_type": "pixtral", "head_dim": 8, "image_size": 32}},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
        "[IMG]",
    ),
    "gemma3": Family(
        {"text_config": _GEMMA, "vision_config": _VIT | {"image_size": 32, "vision_use_head": False}}
        | {"mm_tokens_per_image": 16, "image_token_index": ID["<soft>"]}
        | {"boi_token_index": ID["<boi>"], "eoi_token_index": ID["<eoi>"]},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        {"image_seq_length": 16},
        "<boi>",
        {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"},
    ),
    "gemma4": Family(
        {
            "text_config": _GEMMA
            | {"global_head_dim": 16, "use_bidirectional_attention": "vision"}
            | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 288},
            "vision_config": {name: x for name, x in _VIT.items() if name != "image_size"}
            | {
                "num_key_value_heads": 2,
                "head_dim": 8,
                "pooling_kernel_size": 2,
                "position_embedding_size": 64,
            },
            "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            | {"output_proj_dims": 16},
        }
        | {
            "image_token_id": ID["<soft>"],
            "video_token_id": ID["<|video|>"],
            "audio_token_id": ID["<audio>"],
        },
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "pooling_kernel_size": 2}
        | {"max_soft_tokens": 70},
        {},
        "<soft>",
        {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
        | dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<audio>"),
    ),
    "qwen2_5_vl": _qwen({}, _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen({}, _QWEN3_VIT),
    "qwen3_vl_moe": _qwen(_EXPERTS, _QWEN3_VIT),
    "qwen3_5": _qwen(_DELTA_NET, _QWEN3_VIT | {"deepstack_visual_indexes": []}),
    "qwen3_5_moe": _qwen(
        _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
        _QWEN3_VIT | {"deepstack_visual_indexes": []},
    ),
    "qwen2_vl": _qwen({}, {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}),
    # The graph engine does not know this one.
    "llava_next": Family(
        _LLAVA | {"image_grid_pinpoints": [[16, 32], [32, 16]]},
        {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": [[16, 32], [32, 16]]}
        | _CROP,
        _CLASS_TOKEN,
        "<image>\n",
    ),
}
# Nor this one, which gives a picture fewer tokens beside others.
FAMILIES["llava_onevision"] = Family(
    FAMILIES["llava_next"].config
    | {"vision_config": _VIT | {"model_type": "siglip_vision_model", "vision_use_head": False}}
    | {"video_token_index": ID["<|video|>"]},
    {"image_processor_type": "LlavaOnevisionImageProcessor", "image_grid_pinpoints": [[16, 32], [32, 16]]}
    | {"size": {"height": 16, "width": 16}},
    {"num_image_tokens": 16, "vision_feature_select_strategy": "full", "video_token": "<|video|>"},
    "<image>\n",
)
FAMILIES["smolvlm"] = FAMILIES["idefics3"]._replace(
    images={"image_processor_type": "SmolVLMImageProcessor", **_TILES}
)


def _template(picture):
    """Like those of SmolVLM and LLaVA, it reads only lists of parts."""
    return (
        "<bos>{% for message in messages %}<start>{{ message.role }}{{ '\\n' }}"
        "{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{{{{ {json.dumps(picture)} }}}}"
        "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<end>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant{{ '\\n' }}{% endif %}"
    )


def _save_tokenizer(folder, named):
    """Two line breaks are one token, so Gemma's around a picture merge with those of the text."""
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "\u010a\u010a"]
    model = tokenizers.models.BPE({x: at for at, x in enumerate(letters)}, [("\u010a", "\u010a")])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"extra_special_tokens": named or {}}))


def save_family(name, folder):
    family = FAMILIES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **json.loads(json.dumps(family.config)))
    with_random_weights(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    save_processor(family, folder)
    return folder


def save_processor(family, folder):
    _save_tokenizer(folder, family.tokens)
    (folder / "chat_template.jinja").write_text(_template(family.picture))
    (folder / "preprocessor_config.json").write_text(json.dumps(family.images))
    (folder / "processor_config.json").write_text(json.dumps(family.processor))
