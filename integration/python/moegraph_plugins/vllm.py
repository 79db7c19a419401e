"""vLLM's general plugin. It waits for `--additional-config '{"moegraph": true}'`."""

import functools
from typing import Any


def register() -> None:
    """Plugins are not given the configuration, so this looks at each worker as it is made."""
    from vllm.v1.worker.worker_base import WorkerBase

    construct = WorkerBase.__init__
    if getattr(construct, "looks_for_moegraph", False):
        return

    @functools.wraps(construct)
    def construct_and_look(worker: Any, *args: Any, **kwargs: Any) -> None:
        construct(worker, *args, **kwargs)
        if _is_switched_on(worker.vllm_config.additional_config):
            from moegraph.engines.vllm.worker import attach

            attach(worker)

    vars(construct_and_look)["looks_for_moegraph"] = True
    WorkerBase.__init__ = construct_and_look


def _is_switched_on(additional_config: object) -> bool:
    if not isinstance(additional_config, dict):
        return False
    flag = additional_config.get("moegraph", False)
    if not isinstance(flag, bool):
        raise ValueError(f"--additional-config: moegraph is {flag!r}; expected true or false")
    return flag
