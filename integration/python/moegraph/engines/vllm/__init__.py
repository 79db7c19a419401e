"""The adapter behind vLLM's `--additional-config '{"moegraph": true}'`. See docs/vllm.md."""

import vllm

from moegraph.engines.status import verify_hooks

ENGINE = f"vLLM {vllm.__version__}"

_MOE = "vllm.model_executor.layers.fused_moe"
_SAMPLE = "vllm.v1.worker.gpu.sample"
_DRAFTS = "vllm.v1.worker.gpu.spec_decode"
_ROUTING = "self hidden_states router_logits indices_type input_ids"

# What the adapter replaces or calls, with the parameters that it expects.
_HOOKS = {
    "vllm.v1.worker.worker_base:WorkerBase.load_model": None,
    "vllm.v1.worker.worker_base:WorkerBase.execute_model": None,
    "vllm.v1.worker.worker_base:WorkerBase.compile_or_warm_up_model": None,
    f"{_MOE}.runner.moe_runner:MoERunner.is_monolithic": None,
    f"{_MOE}.routed_experts:RoutedExperts.supports_precomputed_routing": None,
    f"{_MOE}.router.base_router:get_moe_padding_mask": "num_tokens",
    f"{_MOE}.router.base_router:BaseRouter.masks_padding": None,
    f"{_MOE}.router.fused_topk_router:FusedTopKRouter._compute_routing": _ROUTING,
    f"{_MOE}.router.fused_topk_bias_router:FusedTopKBiasRouter._compute_routing": _ROUTING,
    f"{_MOE}.router.grouped_topk_router:GroupedTopKRouter._compute_routing": _ROUTING,
    f"{_MOE}.router.cpu_router:CPURouter._compute_routing": _ROUTING,
    "vllm._custom_ops:moe_align_block_size": (
        "topk_ids num_experts block_size sorted_token_ids experts_ids num_tokens_post_pad "
        "expert_map scatter_idx"
    ),
    f"{_SAMPLE}.sampler:Sampler.__call__": "self logits input_batch",
    f"{_SAMPLE}.sampler:Sampler.get_logprobs_dims": "self idx_mapping_np",
    f"{_SAMPLE}.output:SamplerOutput": (
        "sampled_token_ids logprobs_tensors num_nans num_sampled num_rejected sampling_mask_tensors"
    ),
    f"{_SAMPLE}.output:SamplingMaskTensors.to_cpu_nonblocking": "self",
    f"{_SAMPLE}.output:SamplingMaskTensors.tolists": "self num_sampled_tokens",
    f"{_SAMPLE}.logprob:compute_topk_scores": (
        "logits num_logprobs sampled_token_ids cu_num_logits logprob_token_ids_state "
        "expanded_idx_mapping max_per_req_token_ids logits_mode"
    ),
    # A further parameter would be a further edit, which a bias might not express.
    f"{_SAMPLE}.logit_bias:apply_logit_bias": (
        "logits expanded_idx_mapping pos num_allowed_token_ids allowed_token_ids num_logit_bias "
        "logit_bias_token_ids logit_bias min_lens num_stop_token_ids restore_when_all_masked "
        "stop_token_ids check_all_masked_rows"
    ),
    f"{_SAMPLE}.trace_replay:TraceReplayState.apply_trace": "self sampled idx_mapping",
    f"{_SAMPLE}.logits_processor.interface:LogitsContext": (
        "expanded_idx_mapping idx_mapping idx_mapping_np expanded_local_pos input_ids pos "
        "seq_lens_upper_bound_np"
    ),
    f"{_SAMPLE}.logits_processor.interface:LogitsProcessor.add_request": (
        "self req_idx sampling_params"
    ),
    f"{_SAMPLE}.logits_processor.interface:LogitsProcessor.apply": "self logits ctx",
    f"{_SAMPLE}.thinking_budget:ThinkingBudgetState.apply": "self logits ctx",
    f"{_DRAFTS}.rejection_sampler:RejectionSampler.__call__": (
        "self logits input_batch draft_logits"
    ),
    f"{_DRAFTS}.rejection_sampler:gather_draft_sampled": (
        "input_ids positions logits_indices expanded_idx_mapping expanded_local_pos prefill_len"
    ),
    f"{_DRAFTS}.rejection_sampler:get_max_chunk_logits": "vocab_size",
    f"{_DRAFTS}.rejection_sampler:_iter_request_chunks": "cu_num_logits max_chunk_logits",
    f"{_DRAFTS}.autoregressive.speculator:AutoRegressiveSpeculator": None,
    f"{_DRAFTS}.multi_module_mtp.speculator:MultiModuleMTPSpeculator": None,
    f"{_DRAFTS}.speculator:DraftModelSpeculator.sample_draft": (
        "self hidden_states sample_src_positions idx_mapping temperature seeds draft_step "
        "draft_logits spec_step_idx num_steps"
    ),
    f"{_DRAFTS}.speculator:DraftModelSpeculator.compute_draft_logits": (
        "self hidden_states spec_step_idx"
    ),
    f"{_DRAFTS}.speculator:DraftModelSpeculator._maybe_predict_acceptance": (
        "self logits idx_mapping draft_step"
    ),
    "vllm.v1.worker.gpu.input_batch:InputBatch.make_dummy": None,
    "vllm.v1.worker.gpu.input_batch:get_num_sampled_and_rejected": (
        "num_sampled seq_lens cu_num_logits idx_mapping prefill_len single_token"
    ),
    "vllm.v1.worker.gpu.metrics.logits:get_num_nans": "logits",
    "vllm.v1.engine.input_processor:InputProcessor.process_inputs": None,
    "vllm.v1.outputs:LogprobsTensors": (
        "logprob_token_ids logprobs selected_token_ranks cu_num_generated_tokens "
        "cu_num_generated_tokens_tensor"
    ),
    "vllm.v1.outputs:SamplingMaskLists": "token_ids offsets cu_num_generated_tokens",
}

# Here, so that the modules of this package can import from vLLM without a guard.
verify_hooks(ENGINE, "vLLM 0.36", _HOOKS)
