"""Tiny random models of real architectures."""

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    # Large enough for the answer to depend on the whole prompt.
    "initializer_range": 0.2,
}
_WINDOWED = {"head_dim": 32, "sliding_window": 64}
_EXPERTS = {"num_experts_per_tok": 2}
MODELS = {
    "llama": ("LlamaConfig", {}),
    # 16 KiB of KV for each token.
    "wide": ("LlamaConfig", {"num_key_value_heads": 4, "head_dim": 256}),
    "mistral": ("MistralConfig", _WINDOWED),
    "gemma3": (
        "Gemma3TextConfig",
        _WINDOWED | {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
    ),
    "gpt-oss": ("GptOssConfig", _WINDOWED | _EXPERTS | {"head_dim": 64, "num_local_experts": 4}),
    "qwen3-next": (
        "Qwen3NextConfig",
        _EXPERTS
        | {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention"] * 2 + ["full_attention"],
            "head_dim": 64,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "num_experts": 4,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "granite": (
        "GraniteMoeHybridConfig",
        {
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "mamba_n_heads": 4,
            "mamba_d_head": 64,
            "mamba_d_state": 16,
            "mamba_chunk_size": 32,
            "position_embedding_type": "nope",
        },
    ),
    "nemotron-h": (
        "NemotronHConfig",
        {
            "layers_block_type": ["mamba", "mlp", "attention"],
            "head_dim": 32,
            "mamba_num_heads": 4,
            "ssm_state_size": 16,
            "n_groups": 2,
            "chunk_size": 32,
        },
    ),
    # Each layer has both attention and a state.
    "falcon-h1": (
        "FalconH1Config",
        {"head_dim": 32, "mamba_d_ssm": 256, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 32},
    ),
    # It has states alone.
    "mamba2": (
        "Mamba2Config",
        {"intermediate_size": 256, "num_heads": 4, "state_size": 16, "n_groups": 1, "chunk_size": 32},
    ),
    "lfm2": ("Lfm2Config", {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128}),
    "llama4": (
        "Llama4TextConfig",
        {
            "head_dim": 32,
            "attention_chunk_size": 96,
            "no_rope_layer_interval": 2,
            "interleave_moe_layer_step": 4,
            "intermediate_size_mlp": 128,
        },
    ),
    "deepseek": (
        "DeepseekV2Config",
        {
            "num_key_value_heads": 4,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "q_lora_rank": None,
            "first_k_dense_replace": 2,
        },
    ),
}
_WITH_STATES = {
    "dtype": "bfloat16",
    "enable_prefix_caching": True,
    "block_size": None,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 64 << 20,
}
_IN_BLOCKS = _WITH_STATES | {"max_num_batched_tokens": 128}
# What vLLM's CPU kernels ask of each.
SETTINGS = {
    "gpt-oss": {"dtype": "bfloat16"},
    "qwen3-next": _WITH_STATES,
    **dict.fromkeys(["granite", "nemotron-h", "falcon-h1", "lfm2"], _IN_BLOCKS),
    "mamba2": _IN_BLOCKS | {"block_size": 128, "mamba_block_size": 128},
}


def save(folder, kind, seed=0):
    import torch
    import transformers

    name, fields = MODELS[kind]
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(getattr(transformers, name)(**SIZES | fields)).save_pretrained(folder)
    return str(folder)


def save_eagle(folder):
    """A draft of one layer for the tiny Llama."""
    import safetensors.torch
    import torch
    import transformers

    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1}, architectures=["LlamaForCausalLM"])
    weights = transformers.LlamaModel(config).state_dict() | {"fc.weight": torch.randn(128, 256) / 16}
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    config.save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return str(folder)
