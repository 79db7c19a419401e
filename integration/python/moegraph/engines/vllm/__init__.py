"""The adapter behind vLLM's `--additional-config '{"moegraph": true}'`. See docs/vllm.md."""

import vllm

from moegraph.engines.status import verify_hooks

ENGINE = f"vLLM {vllm.__version__}"

_MOE = "vllm.model_executor.layers.fused_moe"
_SAMPLE = "vllm.v1.worker.gpu.sample"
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
    f"{_SAMPLE}.sampler:Sampler._sample_random": None,
    f"{_SAMPLE}.sampler:Sampler.sample": (
        "self logits expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids "
        "expanded_local_pos seq_lens_upper_bound_np return_logprobs"
    ),
    f"{_SAMPLE}.logits_processor.interface:LogitsContext": (
        "expanded_idx_mapping idx_mapping idx_mapping_np expanded_local_pos input_ids pos "
        "seq_lens_upper_bound_np"
    ),
    f"{_SAMPLE}.logits_processor.interface:LogitsProcessor.add_request": (
        "self req_idx sampling_params"
    ),
    f"{_SAMPLE}.logits_processor.interface:LogitsProcessor.apply": "self logits ctx",
    f"{_SAMPLE}.thinking_budget:ThinkingBudgetState.apply": "self logits ctx",
}

# Here, so that the modules of this package can import from vLLM without a guard.
verify_hooks(ENGINE, "vLLM 0.36", {name: words and words.split() for name, words in _HOOKS.items()})
