"""A small random model of each family, made by transformers."""

import copy

import numpy as np

FACTORS = {"short_factor": [1, 1.1, 1.2, 1.5], "long_factor": [1, 2, 5, 9.0], "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e3}
SLIDING, FULL = "sliding_attention", "full_attention"
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 24}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 7, "vocab_size_per_layer_input": 131}
FAMILIES = {
    "Llama": {"rope_parameters": YARN, "attention_bias": True},
    "Mistral": {"sliding_window": 5},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "tie_word_embeddings": True},
    "Qwen3": {"head_dim": 24},
    "Gemma2": {"head_dim": 8, "sliding_window": 7, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0}
    | {"final_logit_softcapping": 3.0},
    "Gemma3Text": {"head_dim": 8, "sliding_window": 7, "sliding_window_pattern": 2, "query_pre_attn_scalar": 3}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "Phi3": {"rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.5, **FACTORS}}
    | {"original_max_position_embeddings": 128, "sliding_window": 20},
    "GPT2": {},
    "SmolLM3": {"num_hidden_layers": 4},
    "Granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
    | {"logits_scaling": 2.0},
    "Olmo3": {"sliding_window": 130, "layer_types": [SLIDING, FULL], "rope_scaling": YARN | {"rope_theta": 5e5}},
    "Ministral3": {"head_dim": 16}
    | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "Qwen3Moe with dense layers": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    | {"mlp_only_layers": [0]},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 7},
    "Lfm2": {"layer_types": ["conv", FULL], "block_multiple_of": 32},
    "Lfm2 with biases": {"layer_types": [FULL, "conv"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "Qwen3_5Text": {"head_dim": 16, "layer_types": ["linear_attention", FULL], **DELTA},
    "Qwen4Text": {"head_dim": 16, "layer_types": ["linear_attention", FULL], "hc_count": 2, "hc_lowrank": 12, **DELTA}
    | {"indexer_n_heads": 24, "indexer_head_dim": 16, "indexer_budget": 24, "output_gate_type": "sigmoid"},
    "Gemma4Text": {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2, **GEMMA4}
    | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "Gemma4Text with experts": {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0, **GEMMA4}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}
IDS = np.random.default_rng(0).integers(0, 131, 300).tolist()


def config_of(family, **changes):
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
    sizes |= {"intermediate_size": 96, "num_key_value_heads": 2} if family != "GPT2" else {}
    tokens = {"vocab_size": 131, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings = sizes | tokens | copy.deepcopy(FAMILIES[family]) | changes
    return getattr(transformers, f"{family.split()[0]}Config")(**settings)


def randomized(model):
    import torch

    torch.manual_seed(0)
    for name, weight in model.eval().requires_grad_(False).state_dict().items():
        if weight.ndim > 1 or "bias" in name:
            weight.normal_(0, 0.5 if "conv" in name and weight.ndim == 3 else 0.15)
        else:
            weight.uniform_(0.5, 1.5)
    return model


def random_model(family, **changes):
    import transformers

    config = config_of(family, **changes)
    return randomized(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def scores_of(model, ids):
    import torch

    return model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()
