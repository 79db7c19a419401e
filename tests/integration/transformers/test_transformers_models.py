"""Each supported family on graphs, against transformers' own results."""

import pytest
import torch

import moegraph
from moegraph.engines.transformers.models import layouts
from moegraph.engines.transformers.moe import experts
from tiny_models import FAMILIES, build, graph_calls, greedy, prompts

SLIDING = {"sliding_window": 4}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
VARIANTS = {
    "qwen3 unnormalised": ("qwen3", {"norm_topk_prob": False}),
    "qwen3 with dense layers": ("qwen3", {"mlp_only_layers": [0]}),
    "qwen3 sliding": ("qwen3", {**SLIDING, "use_sliding_window": True}),
    "mixtral sliding": ("mixtral", SLIDING),
    "mixtral sliding, eager attention": ("mixtral", {**SLIDING, "attn_implementation": "eager"}),
    "kimi k2, one group": ("deepseek", {"n_group": 1, "topk_group": 1, "rope_parameters": YARN}),
    "deepseek without query latents": ("deepseek", {"q_lora_rank": None, "rope_interleave": False}),
    "deepseek, eager attention": ("deepseek", {"attn_implementation": "eager"}),
    "granite with tied embeddings": ("granite", {"tie_word_embeddings": True}),
}


class KeepLogits(list):
    def __call__(self, input_ids, logits):
        self.append(logits)
        return logits


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_equal_stock_and_later_steps_replay(device, family):
    model = build(family, device)
    batch = prompts(device, 7, 3, 5)
    expected = greedy(model, batch, 12)
    assert len(expected[:, 7:].unique()) > 12, "a model that repeats itself proves little"

    handle = moegraph.enable(model, buckets=(4, 32))
    assert torch.equal(greedy(model, batch, 12), expected)
    # The prompt's body at 32 rows and its head at 4, then the 11 decoding steps at 4.
    assert graph_calls(handle) == {"captures": 3, "replays": 10, "eager_runs": 0}
    assert handle.stats()["padded_rows"] == (32 - 21) + 12 * (4 - 3)

    # Other shapes in the same buckets, so that prefill replays too.
    other = prompts(device, 4, 2, 6, 6)
    tokens = greedy(model, other, 12)
    assert graph_calls(handle) == {"captures": 3, "replays": 23, "eager_runs": 0}
    handle.disable()
    assert torch.equal(tokens, greedy(model, other, 12))


@pytest.mark.parametrize("variant", [*FAMILIES, *VARIANTS])
def test_logits_equal_stock(device, variant):
    family, config = VARIANTS.get(variant, (variant, {}))
    model = build(family, device, **config)
    batch = prompts(device, 9, 2, 6)
    expected, actual = KeepLogits(), KeepLogits()
    greedy(model, batch, logits_processor=[expected])

    handle = moegraph.enable(model)
    greedy(model, prompts(device, 8, 8, 8, 8), 2, logits_processor=[KeepLogits()])
    captures = handle.stats()["captures"]
    greedy(model, batch, logits_processor=[actual])
    assert handle.stats()["captures"] == captures
    torch.testing.assert_close(torch.stack(actual), torch.stack(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("torch_products")
@pytest.mark.parametrize("family", ["qwen3", "deepseek"])
@pytest.mark.parametrize(
    ("product", "width", "bytes_limit"),
    [("grouped_product", 16, 0), ("batched_product", 18, 1 << 20), ("looped_product", 18, 0)],
)
def test_each_expert_product(device, monkeypatch, family, product, width, bytes_limit):
    if product == "grouped_product" and device.type == "cuda":
        pytest.skip("a GPU captures grouped_mm in bfloat16 only, which has a test of its own")
    monkeypatch.setattr(experts, "BATCHED_BYTES_LIMIT", bytes_limit)
    model = build(family, device, moe_intermediate_size=width, experts_implementation="eager")
    chosen = experts.choose_product(
        layouts._standard_matrices(model.model.layers[-1].mlp.experts), 3, 2
    )
    assert chosen is getattr(experts, product)

    batch = prompts(device, 5, 3, 4)
    expected = greedy(model, batch)
    handle = moegraph.enable(model)
    assert torch.equal(greedy(model, batch), expected)
    assert graph_calls(handle) == {"captures": 3, "replays": 6, "eager_runs": 0}


@pytest.mark.usefixtures("torch_products")
@pytest.mark.parametrize(
    ("picks", "detail", "whole"),
    [
        (16, "a decoding step is one graph; prefill breaks at attention", [1, 4, 8]),
        (
            15,
            "a decoding step is one graph up to 4 rows; prefill breaks at attention; "
            "the experts break past 4 rows",
            [1, 4],
        ),
        (1, "prefill breaks at attention; the experts break in every step", []),
    ],
)
def test_the_table_says_where_the_experts_break(device, monkeypatch, picks, detail, whole):
    monkeypatch.setattr(experts, "BATCHED_BYTES_LIMIT", picks * 3 * 18 * 32 * 4)
    model = build("qwen3", device, moe_intermediate_size=18, experts_implementation="eager")
    handle = moegraph.enable(model, buckets=(1, 4, 8))
    assert handle.parts()["graphs"].detail == detail
    for rows in handle.buckets:
        handle._runner.free_graphs()
        greedy(model, prompts(device, *[2] * rows), 2)
        assert (handle._runner.decode.stats()["segments"] == 1) == (rows in whole)


@pytest.mark.parametrize("count", [1023, 1024])
def test_more_experts_than_a_gpu_s_grouped_product_takes(device, count):
    model = build("qwen3", device, num_hidden_layers=1, num_experts=count).bfloat16()
    matrices = layouts._standard_matrices(model.model.layers[0].mlp.experts)
    takes_them = device.type == "cpu" or (
        count < 1024 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )
    assert (experts.choose_product(matrices, 1 << 15, 2) is experts.grouped_product) == takes_them

    batch, handle = prompts(device, 3), moegraph.enable(model)
    assert torch.equal(greedy(model, batch, 3), greedy(model, batch, 3))
    assert graph_calls(handle) == {"captures": 3, "replays": 5, "eager_runs": 0}


def test_padded_rows_reach_no_expert(device, monkeypatch):
    product, pairs = experts.looped_product, []

    def counting_product(x, projection, alignment):
        pairs.append(alignment.total.item())
        return product(x, projection, alignment)

    monkeypatch.setattr(experts, "looped_product", counting_product)
    monkeypatch.setattr(experts, "choose_product", lambda *_: counting_product)
    model = build("qwen3", device, num_hidden_layers=1, num_experts_per_tok=2)
    moegraph.enable(model, buckets=(16,))
    greedy(model, prompts(device, 3, 3, 3), 2)
    # Two products a step: over the picks of 9 tokens, then of 3.
    assert pairs == [18, 18, 6, 6]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_is_close_to_stock_and_replays_exactly(device, family, dtype):
    # Every expert is picked, so that no tie or rounding can change the routing.
    everyone = {"num_experts_per_tok": 8} | ({"topk_group": 4} if family == "deepseek" else {})
    model = build(family, device, initializer_range=0.1, **everyone).to(dtype)
    batch = prompts(device, 5, 3, 4)
    expected, captured, replayed = KeepLogits(), KeepLogits(), KeepLogits()
    greedy(model, batch, 1, logits_processor=[expected])

    handle = moegraph.enable(model)
    greedy(model, batch, 4, logits_processor=[captured])
    greedy(model, batch, 4, logits_processor=[replayed])
    assert graph_calls(handle) == {"captures": 3, "replays": 7, "eager_runs": 0}
    assert torch.equal(torch.stack(replayed), torch.stack(captured))
    tolerance = 8 * torch.finfo(dtype).eps * expected[0].abs().max().item()
    torch.testing.assert_close(replayed[0], expected[0], rtol=0, atol=tolerance)


def test_a_prompt_past_the_largest_bucket_runs_eagerly(device):
    model = build("qwen3", device)
    batch = prompts(device, 9, 6)
    expected = greedy(model, batch)
    handle = moegraph.enable(model, buckets=(2, 8))
    assert torch.equal(greedy(model, batch), expected)
    assert graph_calls(handle) == {"captures": 2, "replays": 6, "eager_runs": 1}
