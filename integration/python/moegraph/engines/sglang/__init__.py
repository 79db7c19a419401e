"""The adapter behind SGLang's `--enable-moegraph`. See docs/sglang.md."""

from functools import partial

import sglang

from moegraph.engines.status import verify_hooks

ENGINE = f"SGLang {sglang.__version__}"

_LAYERS = "sglang.srt.layers"
_EXECUTOR = "sglang.srt.model_executor"
_SAMPLING = "sglang.srt.sampling"
_SPEC = "sglang.srt.speculative"
_BATCH = f"{_SAMPLING}.sampling_batch_info:SamplingBatchInfo"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"

# What the adapter replaces or calls, with the parameters that it expects.
_HOOKS = {
    "sglang.srt.plugins.hook_registry:HookRegistry._apply_target": "target hooks",
    f"{_SCHEDULER}.init_all_cuda_graphs": "self",
    f"{_SCHEDULER}._handle_generate_request": "self recv_req mm_cleanup mm_input_error",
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
    f"{_LAYERS}.sampler:_select_sampling_mask_rows": "tensor batch_indices",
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

# Only a server that speculates needs these.
SPECULATION_HOOKS = {
    f"{_SAMPLING}.sampling_params_pool:_any_row_with_seed": "has_seed top_ks",
    f"{_SAMPLING}.sampling_pipeline:VerifyStep.adjust": "self logits_output host_tree barrier",
    f"{_SAMPLING}.verify_accept:TreeAccept.compute_logprobs": "self batch logits_output",
    f"{_SAMPLING}.verify_accept:BlockAccept.compute_logprobs": "self batch logits_output",
    f"{_SAMPLING}.verify_accept:VerifyAccept.accept_rows": "self",
    f"{_SPEC}.eagle_utils:_tree_accept": (
        "verify_input batch logits_output next_token_logits vocab_shard sampling_info candidates "
        "uno_target_max_top_k watermark simulated_acc_len simulated_acc_len_rng "
        "sparse_bonus_argmax local_keys"
    ),
    f"{_SPEC}.eagle_utils:_verify_outputs": "rows bs depth device packed init",
    "sglang.kernels.ops.speculative.spec_tree:verify_tree_greedy_func": (
        "predicts accept_index accept_token_num candidates retrieve_index retrieve_next_token "
        "retrieve_next_sibling target_predict"
    ),
    f"{_SPEC}.dflash_utils:compute_dflash_sampling_correct_drafts_and_bonus": (
        "candidates next_token_logits sampling_info max_top_k uniform_top_k_value threshold_single "
        "threshold_acc uniform_samples uniform_samples_for_final_sampling use_sparse_topk"
    ),
    f"{_SPEC}.dflash_utils:build_speculative_verify_target_probs": (
        "next_token_logits sampling_info draft_token_num bs max_top_k uniform_top_k_value "
        "use_sparse_topk"
    ),
    f"{_SPEC}.spec_utils:sample_draft_proposal": (
        "next_token_logits temperatures top_ks sampling_seeds positions draft_step fused"
    ),
    f"{_SPEC}.eagle_draft_cuda_graph_runner:EAGLEDraftCudaGraphRunner.capture_one_shape": None,
}

verify_fit = partial(verify_hooks, ENGINE, "SGLang 1.0")

# Here, so that the modules of this package can import from SGLang without a guard.
verify_fit(_HOOKS)
