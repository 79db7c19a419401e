"""The start of an SGLang worker, up to where it would load a model."""

import pkgutil
import sys

ARGUMENTS = ["--model-path", "dummy", "--device", "cpu", "--sampling-backend", "pytorch"]


def start(server_args, rank, folder):
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish

    load_plugins()
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    init_distributed_environment(server_args.tp_size, rank, f"file://{folder}/store", rank, "gloo")
    initialize_model_parallel()


def wrapped():
    """Which of the functions that the flag replaces have a hook of SGLang's kind."""
    names = (
        "layers.moe.topk:select_experts",
        "layers.moe.moe_runner.triton_utils.fused_moe:moe_align_block_size",
        "model_executor.forward_batch_info:enable_num_token_non_padded",
        "model_executor.forward_batch_info:ForwardBatch.moe_num_token_non_padded",
        "model_executor.model_runner:ModelRunner.initialize",
        "model_executor.model_runner:ModelRunner.init_cuda_graphs",
    )
    codes = {name: pkgutil.resolve_name(f"sglang.srt.{name}").__code__ for name in names}
    return [name for name, code in codes.items() if code.co_filename.endswith("hook_registry.py")]


def describe(server_args, folder):
    """What a spawned worker finds changed."""
    start(server_args, 0, folder)
    from sglang.srt.layers.sampler import create_sampler
    from sglang.srt.model_executor.forward_batch_info import enable_num_token_non_padded

    return {
        "modules": sorted(name for name in sys.modules if name.startswith("moegraph")),
        "wrapped": wrapped(),
        "sampler": type(create_sampler()).__module__,
        "counts live rows": enable_num_token_non_padded(),
    }
