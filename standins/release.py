"""The values of the released GLM-5.3-Flash configuration (zai-org/GLM-5.3-Flash), at any depth and width."""

from typing import Any

Json = dict[str, Any]

TEXT: Json = dict(
    model_type="glm5_next_text",
    dtype="bfloat16",
    vocab_size=154880,
    hidden_size=4096,
    hidden_act="silu",
    max_position_embeddings=1048576,
    rms_norm_eps=1e-5,
    tie_word_embeddings=False,
    num_nextn_predict_layers=1,
    eos_token_id=[154820, 154827, 154829],
    pad_token_id=154820,
    # Hyper-connections
    mhc=True,
    hc_mult=4,
    hc_eps=1e-6,
    hc_sinkhorn_iters=20,
    # Sparse attention
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=256,
    qk_rope_head_dim=0,
    v_head_dim=256,
    head_dim=0,
    attention_bias=False,
    mla_use_nope=True,
    index_n_heads=32,
    index_head_dim=128,
    index_topk=2048,
    index_kpool=4,
    index_kpool_compress=True,
    index_kpool_always_select_tail=True,
    index_share_for_mtp_iteration=True,
    # MLPs
    intermediate_size=12288,
    moe_intermediate_size=2048,
    swiglu_limit=10.0,
    n_routed_experts=288,
    n_shared_experts=1,
    num_experts_per_tok=8,
    n_group=1,
    topk_group=1,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    moe_router_dtype="float32",
)
VISION: Json = dict(
    model_type="glm5_next_vision",
    depth=24,
    hidden_size=1024,
    num_heads=16,
    intermediate_size=4096,
    projection_intermediate_size=10240,
    hidden_act="silu",
    swiglu_limit=10.0,
    attention_bias=True,
    rms_norm_eps=1e-5,
    image_size=448,
    in_channels=3,
    patch_size=14,
    temporal_patch_size=2,
    spatial_merge_size=2,
)
FP8: Json = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
IMAGE_PROCESSOR: Json = dict(
    image_processor_type="Glm5NextImageProcessor",
    patch_size=14,
    temporal_patch_size=2,
    merge_size=2,
    image_mean=[0.48145466, 0.4578275, 0.40821073],
    image_std=[0.26862954, 0.26130258, 0.27577711],
    min_image_tokens=16,
    max_image_tokens=8000,
)


def configuration(
    layers: int = 45,
    dense: int = 3,
    heads: int = 64,
    linear_head_dim: int = 128,
    period: int = 4,
    text: Json | None = None,
    vision: Json | None = None,
) -> Json:
    """Returns a config.json without quantisation. The defaults are the release's.

    The first `dense` layers have no experts, and every `period`-th layer has sparse attention.
    """
    sparse = list(range(period - 1, layers, period))
    linear = [index for index in range(layers) if index not in sparse]
    text = TEXT | (text or {})
    derived = dict(
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        qk_head_dim=text["qk_nope_head_dim"],
        first_k_dense_replace=dense,
        layer_types=["deepseek_sparse_attention" if index in sparse else "linear_attention" for index in range(layers)],
        mlp_layer_types=["dense" if index < dense else "sparse" for index in range(layers)],
        indexer_types=["full"] * layers,
        linear_attn_config=dict(
            num_heads=heads,
            head_dim=linear_head_dim,
            short_conv_kernel_size=4,
            gate_lower_bound=-5.0,
            kda_layers=linear,
            full_attn_layers=sparse,
        ),
    )
    return dict(
        architectures=["Glm5NextForConditionalGeneration"],
        model_type="glm5_next",
        tie_word_embeddings=False,
        text_config=derived | text,
        vision_config=VISION | (vision or {}) | dict(out_hidden_size=text["hidden_size"]),
    )
