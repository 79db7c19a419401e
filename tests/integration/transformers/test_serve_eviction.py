"""Requests that wait for a full cache, when those that fill it do not run to their end."""

import pytest

from serving_reference import answer, poisoned, prompt
from test_serve_engine import loops, request_for, serving


@pytest.mark.parametrize("ending", ["hangs up", "fails"])
@loops
def test_an_evicted_request_goes_on_when_the_other_one_leaves(device, loop, ending):
    model, prompts = poisoned("qwen3", device), {"0": prompt(3, 0), "1": prompt(3, 1)}
    expected = {name: answer(model, tokens, 30) for name, tokens in prompts.items()}
    with serving(model, num_blocks=12, **loop) as engine:
        manager, left = engine.manager, []
        scheduler = manager.batch_processor.scheduler

        def leave_after_an_eviction(_, logits):
            if scheduler.block_new_requests and not left:
                (name,) = scheduler.active_requests
                left.append(name)
                if ending == "fails":
                    raise RuntimeError(ending)
                manager.cancel_request(name)
            return logits

        for name, tokens in prompts.items():
            request = request_for(model, int(name), tokens, 30)
            request.processors.append(leave_after_an_eviction)
            engine.add(request)
        results = [manager.get_result(timeout=20) for _ in range(1 + (ending == "fails"))]
    assert left, "none was evicted"
    assert results[-1] is not None, "the evicted request still waits"
    assert results[-1].generated_tokens == expected[results[-1].request_id]
