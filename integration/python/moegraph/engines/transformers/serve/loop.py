"""Sets up transformers' continuous-batching loop, and its paged cache, for our step."""

import copy
from typing import Any

import transformers

from moegraph.engines.transformers.serve.hooks import Unservable

_CPU_CACHE_TOKENS, _CPU_STEP_TOKENS = 1 << 16, 1 << 10


class Unbatchable(Unservable):
    """transformers' continuous batching cannot run the model, which is left as it was."""


def make_manager(model: Any, batching_config: Any) -> Any:
    """Returns a manager that has its cache and its batch processor, and has not started."""
    # Without sampling settings, so that the manager has none to apply to every request.
    eos = model.generation_config.eos_token_id
    shared = transformers.GenerationConfig(eos_token_id=eos)  # type: ignore[no-untyped-call]
    try:
        manager = model.init_continuous_batching(shared, _adapt(batching_config, model))
        manager.warmup()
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
    # Our step has graphs of its own, and reads each step's tokens before the next is prepared.
    config.use_cuda_graph = config.use_async_batching = False
    if model.device.type == "cpu":
        # transformers would fill most of the machine's memory, much of it with an attention mask.
        config.max_batch_tokens = config.max_batch_tokens or _CPU_STEP_TOKENS
        if config.num_blocks is None and config.max_memory_percent is None:
            config.num_blocks = _CPU_CACHE_TOKENS // config.block_size
    config.max_memory_percent = config.max_memory_percent or 0.8  # The rest is for the graphs.
    return config
