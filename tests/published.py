"""Tiny random checkpoints that have the fields, the class and the tensors' names of published ones.

Each config is spelled as its config.json is, and keeps that file's switches. Only sizes have shrunk: widths,
counts of layers, heads and experts, and the windows, chunks and contexts, so that 300 tokens span several.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from hyperlaunch.models.rewrites.timm_towers import without_timm_towers
from tests.tiny_families import VOCAB_SIZE, with_random_weights

WINDOW, CHUNK, CONTEXT = 48, 64, 128  # CONTEXT is the length before RoPE was stretched
_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 32 * CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_SLIDING = ["sliding_attention", "full_attention"]


def _causal(model_type, name, **fields):
    head = {"model_type": model_type, "architectures": [f"{name}ForCausalLM"], "torch_dtype": "bfloat16"}
    return {key: x for key, x in (head | _TEXT | fields).items() if x is not ...}


def _multimodal(model_type, name, text, **fields):
    head = {"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"]}
    return head | {"torch_dtype": "bfloat16", "text_config": _TEXT | text} | fields


def _remote(file, name):
    classes = {"AutoConfig": f"configuration_{file}.{name}Config"}
    return classes | {"AutoModelForCausalLM": f"modeling_{file}.{name}ForCausalLM"}


def _llama3_rope(factor, high):
    lengths = {"low_freq_factor": 1.0, "high_freq_factor": high, "original_max_position_embeddings": CONTEXT}
    return {"rope_type": "llama3", "factor": factor, **lengths}


def _yarn(factor, **fields):
    ramp = {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": CONTEXT}
    return {"factor": factor, **ramp, **fields}


_QWEN3 = {"rope_theta": 1e6, "rope_scaling": None, "sliding_window": None, "use_sliding_window": False}
_QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "mlp_only_layers": [],
    "router_aux_loss_coef": 0.001,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 16, "spatial_merge_size": 2}
_QWEN_IDS = {"vision_start_token_id": 252, "vision_end_token_id": 253}
_QWEN_IDS |= {"image_token_id": 254, "video_token_id": 255}
_DELTA_NET = {
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
}


def _qwen3_5(model_type, name, tied, **text):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text |= _DELTA_NET | {
        "model_type": f"{model_type}_text",
        "layer_types": ["linear_attention", "full_attention"],
        "attn_output_gate": True,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "mamba_ssm_dtype": "float32",
        "tie_word_embeddings": tied,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
    }
    tower = _QWEN_TOWER | {"model_type": model_type, "deepstack_visual_indexes": []}
    return _multimodal(model_type, name, text, vision_config=tower, tie_word_embeddings=tied, **_QWEN_IDS)


def _nemotron_h(pattern, **fields):
    mamba = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "expand": 2}
    mamba |= {"chunk_size": CHUNK, "conv_kernel": 4, "use_conv_bias": True, "use_mamba_kernels": True}
    mamba |= {"time_step_floor": 0.0001, "time_step_min": 0.001, "time_step_max": 0.1}
    return _causal(
        "nemotron_h",
        "NemotronH",
        auto_map=_remote("nemotron_h", "NemotronH"),
        hybrid_override_pattern=pattern,
        num_hidden_layers=len(pattern),
        mlp_hidden_act="relu2",
        layer_norm_epsilon=1e-5,
        rescale_prenorm_residual=True,
        residual_in_fp32=False,
        num_logits_to_keep=1,
        pad_token_id=0,
        sliding_window=None,
        tie_word_embeddings=False,
        **mamba | fields,
    )


_SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_NEMOTRON_EXPERTS = _SIGMOID_EXPERTS | {"moe_shared_expert_intermediate_size": 64}
_DENSE_FIRST = {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1, "tie_word_embeddings": False}
_LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "head_dim": ...,
}
_MAMBA = {
    "mamba_chunk_size": CHUNK,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
    "mamba_d_conv": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_expand": 2,
    "mamba_n_groups": 1,
    "mamba_n_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "pad_token_id": 0,
}
_LFM2 = {
    "layer_types": ["conv", "full_attention"],
    "conv_L_cache": 3,
    "conv_bias": False,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "pad_token_id": 0,
    "head_dim": ...,
}
_GEMMA3 = {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 16,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "cache_implementation": "hybrid",
}
_SECOND_TABLE = {
    "hidden_size_per_layer_input": 16,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": 2 * _SLIDING,
}
_GEMMA3N = _SECOND_TABLE | {
    "model_type": "gemma3n_text",
    "vocab_size_per_layer_input": 240,
    "intermediate_size": [96] * 4,
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    "altup_active_idx": 0,
    "altup_coef_clip": 120.0,
    "altup_correct_scale": True,
    "altup_num_inputs": 4,
    "laurel_rank": 8,
    "final_logit_softcapping": 30.0,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": WINDOW,
}


def _gemma4(**text):
    rope = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    fields = {
        "model_type": "gemma4_text",
        "layer_types": _SLIDING,
        "sliding_window": WINDOW,
        "global_head_dim": 32,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "full_attention": rope,
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    tower = _TOWER | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "head_dim": 16}
    tower |= {"patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 64, "standardize": True}
    ids = {"boi_token_id": 250, "eoi_token_id": 251, "audio_token_id": 253}
    ids |= {"image_token_id": 254, "video_token_id": 255}
    return _multimodal("gemma4", "Gemma4", fields | text, vision_config=tower, audio_config=None, **ids)


def _mistral3(**text):
    tower = _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 56, "patch_size": 14}
    return _multimodal(
        "mistral3",
        "Mistral3",
        {"rms_norm_eps": 1e-5, "sliding_window": None, **text},
        vision_config=tower | {"hidden_act": "silu", "rope_theta": 1e4},
        image_token_index=254,
        multimodal_projector_bias=False,
        spatial_merge_size=2,
        vision_feature_layer=-1,
    )


def _llama4(**text):
    fields = {
        "model_type": "llama4_text",
        "num_hidden_layers": 4,  # The fourth has no RoPE, and a temperature that grows with the position.
        "floor_scale": CHUNK,
        "attention_chunk_size": CHUNK,
        "intermediate_size": 32,
        "intermediate_size_mlp": 96,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "output_router_logits": False,
        "router_aux_loss_coef": 0.001,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    }
    tower = _TOWER | {"model_type": "llama4_vision_model", "image_size": 56, "patch_size": 14}
    tower |= {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32}
    ids = {"boi_token_index": 252, "eoi_token_index": 253, "image_token_index": 254}
    return _multimodal(
        "llama4", "Llama4", fields | text, vision_config=tower | {"vision_output_dim": 32}, **ids
    )


_PHI = {"rms_norm_eps": 1e-5, "pad_token_id": 0, "head_dim": ...}

PUBLISHED = {
    "Qwen3": _causal("qwen3", "Qwen3", **_QWEN3, tie_word_embeddings=False),
    "Qwen3 MoE": _causal("qwen3_moe", "Qwen3Moe", **_QWEN3, **_QWEN_EXPERTS, norm_topk_prob=True),
    "Qwen3-VL MoE": _multimodal(
        "qwen3_vl_moe",
        "Qwen3VLMoe",
        {"model_type": "qwen3_vl_moe_text", **_QWEN_EXPERTS, "moe_intermediate_size": 24, "rope_theta": 5e6}
        | {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}},
        vision_config=_QWEN_TOWER | {"model_type": "qwen3_vl_moe", "deepstack_visual_indexes": [0]},
        tie_word_embeddings=False,
        **_QWEN_IDS,
    ),
    "Qwen3-Next": _causal(
        "qwen3_next",
        "Qwen3Next",
        **_DELTA_NET | _QWEN_EXPERTS,
        shared_expert_intermediate_size=32,
        norm_topk_prob=True,
        partial_rotary_factor=0.25,
        rope_theta=1e7,
        rope_scaling=None,
    ),
    "Qwen3.5": _qwen3_5("qwen3_5", "Qwen3_5", tied=True),
    "Qwen3.5 MoE": _qwen3_5(
        "qwen3_5_moe", "Qwen3_5Moe", tied=False, **_QWEN_EXPERTS, shared_expert_intermediate_size=32
    ),
    "Nemotron-H": _nemotron_h("M-*", time_step_limit=[0.0, float("inf")]),
    "Nemotron 3 Nano": _nemotron_h("M*E", **_NEMOTRON_EXPERTS),
    "Nemotron 3 Super": _nemotron_h(
        "M*E",
        **_NEMOTRON_EXPERTS | {"routed_scaling_factor": 5.0},
        moe_latent_size=16,
        num_nextn_predict_layers=1,
        mtp_hybrid_override_pattern="*E",
    ),
    "Granite 4.0 H": _causal(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        **_MAMBA,
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
        attention_multiplier=1 / 16,
        embedding_multiplier=12,
        residual_multiplier=0.22,
        logits_scaling=6,
        num_local_experts=8,
        num_experts_per_tok=2,
        intermediate_size=32,
        shared_intermediate_size=64,
        router_aux_loss_coef=0.0,
        tie_word_embeddings=True,
        head_dim=...,
    ),
    "LFM2": _causal(
        "lfm2",
        "Lfm2",
        **_LFM2,
        block_ff_dim=144,
        block_auto_adjust_ff_dim=True,
        block_ffn_dim_multiplier=1.0,
        block_multiple_of=32,
        intermediate_size=...,
    ),
    "LFM2 MoE": _causal(
        "lfm2_moe",
        "Lfm2Moe",
        **_LFM2,
        num_dense_layers=1,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        use_expert_bias=True,
    ),
    "Falcon-H1": _causal(
        "falcon_h1",
        "FalconH1",
        **_MAMBA | {"mamba_n_heads": 6, "mamba_d_ssm": 96},
        mamba_norm_before_gate=False,
        mamba_rms_norm=False,
        attention_out_multiplier=0.9375,
        embedding_multiplier=5.657,
        key_multiplier=0.3906,
        lm_head_multiplier=0.0391,
        mlp_multipliers=[0.8839, 0.5859],
        ssm_in_multiplier=1.25,
        ssm_multipliers=[0.3536, 0.25, 0.3536, 0.5, 0.3536],
        ssm_out_multiplier=0.2357,
        rope_theta=1e11,
        tie_word_embeddings=False,
    ),
    "Llama 3": _causal(
        "llama",
        "Llama",
        rms_norm_eps=1e-5,
        rope_theta=5e5,
        rope_scaling=_llama3_rope(32.0, high=4.0),
        tie_word_embeddings=True,
    ),
    "Llama 4 Scout": _llama4(
        interleave_moe_layer_step=1, use_qk_norm=True, rope_scaling=_llama3_rope(16.0, high=1.0)
    ),
    "Llama 4 Maverick": _llama4(interleave_moe_layer_step=2, use_qk_norm=False, rope_scaling=None),
    "Gemma 3": _multimodal(
        "gemma3",
        "Gemma3",
        _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        vision_config=_TOWER
        | {"model_type": "siglip_vision_model", "image_size": 56, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=252,
        eoi_token_index=253,
        image_token_index=254,
    ),
    "Gemma 3n": _multimodal(
        "gemma3n",
        "Gemma3n",
        _GEMMA3N,
        vision_config={"model_type": "gemma3n_vision", "vocab_offset": 240, "vocab_size": 8}
        | {"architecture": "mobilenetv5_300m_enc", "label_names": ["LABEL_0", "LABEL_1"], "num_classes": 2},
        audio_config={"model_type": "gemma3n_audio", "vocab_offset": 248, "vocab_size": 8, "hidden_size": 32}
        | {"conf_num_hidden_layers": 1, "conf_num_attention_heads": 2, "sscp_conv_channel_size": [4, 4]},
        eoi_token_id=240,
        image_token_id=241,
        eoa_token_id=248,
        audio_token_id=249,
    ),
    "Gemma 4 E2B": _gemma4(**_SECOND_TABLE, num_key_value_heads=1, use_double_wide_mlp=True),
    "Gemma 4 26B-A4B": _gemma4(
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        use_bidirectional_attention="vision",
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=32,
    ),
    "Ministral 3": _mistral3(
        model_type="ministral3",
        tie_word_embeddings=True,
        max_position_embeddings=16 * CONTEXT,
        rope_parameters=_yarn(16.0, rope_type="yarn", type="yarn", mscale=1.0, mscale_all_dim=1.0)
        | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1},
    ),
    "Mistral Small 3": _mistral3(model_type="mistral", rope_theta=1e9),
    "GLM-4.5": _causal(
        "glm4_moe",
        "Glm4Moe",
        **_SIGMOID_EXPERTS | _DENSE_FIRST,
        attention_bias=True,
        use_qk_norm=True,
        partial_rotary_factor=0.5,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        pad_token_id=0,
    ),
    "GLM-4.7-Flash": _causal(
        "glm4_moe_lite",
        "Glm4MoeLite",
        **_SIGMOID_EXPERTS | _DENSE_FIRST | _LATENT | {"routed_scaling_factor": 1.8, "v_head_dim": 24},
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        pad_token_id=0,
    ),
    "gpt-oss": _causal(
        "gpt_oss",
        "GptOss",
        layer_types=_SLIDING,
        sliding_window=WINDOW,
        attention_bias=True,
        num_local_experts=8,
        num_experts_per_tok=2,
        experts_per_token=2,
        intermediate_size=64,  # as wide as the model, so no shape shows which way a matrix lies
        swiglu_limit=7.0,
        output_router_logits=False,
        router_aux_loss_coef=0.9,
        rms_norm_eps=1e-5,
        rope_theta=150000,
        rope_scaling=_yarn(32.0, rope_type="yarn", truncate=False),
        pad_token_id=0,
    ),
    "DeepSeek-V3": _causal(
        "deepseek_v3",
        "DeepseekV3",
        **_SIGMOID_EXPERTS | _DENSE_FIRST | _LATENT | {"n_group": 4, "topk_group": 2},
        auto_map=_remote("deepseek", "DeepseekV3"),
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        rope_theta=10000,
        rope_scaling=_yarn(40, type="yarn", mscale=1.0, mscale_all_dim=1.0),
        max_position_embeddings=40 * CONTEXT,
    ),
    "Phi-4": _causal(
        "phi3",
        "Phi3",
        **_PHI,
        original_max_position_embeddings=32 * CONTEXT,
        rope_theta=250000.0,
        rope_scaling=None,
        sliding_window=None,
    ),
    "Phi-4-mini": _causal(
        "phi3",
        "Phi3",
        **_PHI,
        auto_map=_remote("phi3", "Phi3"),
        original_max_position_embeddings=CONTEXT,
        partial_rotary_factor=0.75,
        rope_theta=1e4,
        rope_scaling={"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1, 2.4, 6, 15, 32, 48]},
        sliding_window=64 * CONTEXT,
        tie_word_embeddings=True,
    ),
}
# One of each kind of tensor that the published files hold, and that the class has no use for.
_UNUSED = {
    "Qwen3-Next": ["mtp.fc.weight"],
    "Qwen3.5": ["mtp.fc.weight"],
    "Qwen3.5 MoE": ["mtp.fc.weight"],
    "Nemotron 3 Super": ["mtp.layers.0.eh_proj.weight"],
    "Gemma 3n": [
        "model.language_model.layers.3.self_attn.k_proj.weight",
        "model.vision_tower.timm_model.conv_stem.conv.weight",
    ],
    "Gemma 4 E2B": ["model.language_model.layers.3.self_attn.k_proj.weight"],
    **dict.fromkeys(("GLM-4.5", "GLM-4.7-Flash", "DeepSeek-V3"), ("model.layers.2.eh_proj.weight",)),
}


def save_published(name, folder: Path, **fields):
    """`fields` replace those at the top of its config.json. The weights are in bf16, as usual."""
    content = PUBLISHED[name] | fields
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(content))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if name == "Mistral Small 3":  # Its files hold an output layer, although its config's default is to tie.
        config.tie_word_embeddings = False
    torch.manual_seed(0)
    with without_timm_towers():
        model = with_random_weights(getattr(transformers, content["architectures"][0])(config))
    # The files of these hold their experts stacked, which is not how the library would write them.
    model.bfloat16().save_pretrained(folder, save_original_format=name not in ("Qwen3.5 MoE", "Qwen3-VL MoE"))
    (folder / "config.json").write_text(json.dumps(content))
    tensors = load_file(folder / "model.safetensors")
    if name == "Qwen3-VL MoE":  # as [experts, inputs, outputs]
        tensors |= {each: x.mT.contiguous() for each, x in tensors.items() if ".experts." in each}
    tensors |= {each: torch.randn(32, 64).bfloat16() for each in _UNUSED.get(name, ())}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_as_named(folder: Path):
    """In fp32, on the class that its config.json names, which must find each of its tensors."""
    model_class = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    with without_timm_towers():
        model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], f"{folder} lacks {min(report['missing_keys'])}"
    return model
