"""The adapter behind SGLang's `--enable-moegraph`. See docs/sglang.md."""

import sglang

from moegraph.engines.status import verify_hooks

ENGINE = f"SGLang {sglang.__version__}"

_LAYERS = "sglang.srt.layers"
_EXECUTOR = "sglang.srt.model_executor"
_BATCH = "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo"

# What the adapter replaces or calls, with the parameters that it expects.
_HOOKS = {
    "sglang.srt.plugins.hook_registry:HookRegistry._apply_target": "target hooks",
    f"{_EXECUTOR}.model_runner:ModelRunner.initialize": "self",
    f"{_EXECUTOR}.model_runner:ModelRunner.init_cuda_graphs": None,
    f"{_EXECUTOR}.forward_batch_info:enable_num_token_non_padded": "",
    f"{_EXECUTOR}.forward_batch_info:ForwardBatch.moe_num_token_non_padded": "self",
    f"{_EXECUTOR}.forward_context:ForwardContext.moe_num_token_non_padded": None,
    f"{_LAYERS}.moe.topk:TopKConfig.num_shared_topk_slots": None,
    f"{_LAYERS}.moe.topk:TopKConfig.fused_gate_packed_ids": None,
    f"{_LAYERS}.moe.topk:_resolve_dp_real_rows": "",
    f"{_LAYERS}.moe.route_quant_handoff:_handoff.request_x": None,
    f"{_LAYERS}.moe.utils:has_per_rank_fused_shared_slots": None,
    f"{_LAYERS}.moe.topk:fused_shared_expert_weight": "routed_scaling_factor fused_in_topk",
    f"{_LAYERS}.moe.utils:is_moe_input_scattered_across_dp_ranks": "",
    f"{_LAYERS}.moe.topk:select_experts": (
        "hidden_states router_logits topk_config layer_id num_token_non_padded "
        "expert_location_dispatch_info dynamic_expert_bias router_logits_partials"
    ),
    f"{_LAYERS}.moe.moe_runner.triton_utils.moe_align_block_size:moe_align_block_size": (
        "topk_ids block_size num_experts ignore_invalid_expert return_inactive_prefix_count "
        "pad_expert_ids"
    ),
    f"{_LAYERS}.sampler:register_sampler_backend": "backend factory",
    f"{_LAYERS}.sampler:_SamplingMaskCapture": "weights token_ids selected_weight batch_rows",
    f"{_LAYERS}.sampler:Sampler.forward": (
        "self logits_output sampling_info return_logprob top_logprobs_nums token_ids_logprobs "
        "positions logprob_logits"
    ),
    f"{_LAYERS}.sampler:Sampler._sync_token_ids_across_tp": (
        "self batch_next_token_ids sampling_info"
    ),
    f"{_LAYERS}.sampler:Sampler._build_greedy_sampling_mask_output": (
        "self batch_indices batch_next_token_ids support_capture_indices"
    ),
    f"{_LAYERS}.sampler:Sampler._build_sampling_mask_output": (
        "self batch_next_token_ids sampling_mask_capture support_capture_indices"
    ),
    f"{_LAYERS}.logprob_processor:OutputLogprobProcessor.compute_logprobs": (
        "self logprobs top_logprobs_nums token_ids_logprobs batch_next_token_ids"
    ),
    f"{_BATCH}.sampling_seeds": None,
    f"{_BATCH}.facts": None,
}

# Here, so that the modules of this package can import from SGLang without a guard.
verify_hooks(
    ENGINE,
    "SGLang 1.0",
    {name: None if words is None else words.split() for name, words in _HOOKS.items()},
)
