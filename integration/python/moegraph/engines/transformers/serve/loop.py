"""Sets up transformers' continuous-batching loop, and its paged cache, for our step."""

import copy
from typing import Any

import transformers
from transformers.generation.continuous_batching.utils import WorkloadHints

from moegraph.engines.transformers.serve.hooks import Unservable

_CPU_CACHE_TOKENS, _CPU_STEP_TOKENS = 1 << 16, 1 << 10


class Unbatchable(Unservable):
    """transformers' continuous batching cannot run the model, which is left as it was."""


def make_manager(model: Any, batching_config: Any, context_length: int | None) -> Any:
    """Returns a manager that has its cache and its batch processor, and has not warmed up."""
    # Without settings, so that the manager has none to apply to every request.
    shared = transformers.GenerationConfig(eos_token_id=-1)  # type: ignore[no-untyped-call]
    hints = WorkloadHints(max_prompt_length=context_length) if context_length else None
    try:
        manager = model.init_continuous_batching(shared, _adapt(batching_config, model), hints)
        manager.batch_processor = manager._get_batch_processor()
    except MemoryError as error:
        raise Unservable(f"the cache does not fit; see --cb-num-blocks. {error}") from error
    except Exception as error:  # It has no one way to say that it does not know a kind of layer.
        raise Unbatchable(f"transformers cannot make the paged cache: {error}") from error
    _reopen_when_idle(manager.batch_processor.scheduler)
    return manager


def _reopen_when_idle(scheduler: Any) -> None:
    """After an eviction, transformers starts no request until one has run to its end.

    If those that were running fail or hang up instead, the others would wait for ever.
    """
    schedule = scheduler.schedule_batch

    def schedule_batch(*args: Any, **kwargs: Any) -> Any:
        if not scheduler.active_requests:
            scheduler.block_new_requests = False
        return schedule(*args, **kwargs)

    scheduler.schedule_batch = schedule_batch


def _adapt(given: Any, model: Any) -> Any:
    config: Any = copy.deepcopy(given) if given else transformers.ContinuousBatchingConfig()
    if model.device.type == "cpu":
        config.use_cuda_graph = config.use_async_batching = False  # even if there is a GPU
        # transformers would fill most of the machine's memory, much of it with an attention mask.
        config.max_batch_tokens = config.max_batch_tokens or _CPU_STEP_TOKENS
        if config.num_blocks is None and config.max_memory_percent is None:
            config.num_blocks = _CPU_CACHE_TOKENS // config.page_size
    # The rest is for the graphs and the sampler.
    config.max_memory_percent = config.max_memory_percent or 0.8
    return config
