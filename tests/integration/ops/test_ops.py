"""What the Python layer adds to the kernels: arguments, outputs, seeds, streams and tracing."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moegraph
from moegraph import Alignment, Gating, Samples, Status
from processes import passes_alone


def assert_same(actual, expected):
    for left, right in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (left.dtype, left.tolist()) == (right.dtype, right.tolist())


def every_operation(logits, x, live, top_p):
    totals = moegraph.Tally.zeros(logits.shape[1], x.device)
    gating, alignment = moegraph.route(logits, 2, 4, num_valid=live)
    ids = moegraph.gate(logits, 3, scoring="sigmoid", index_dtype=torch.int64).ids
    mixed = moegraph.combine(moegraph.dispatch(x, alignment), alignment, gating.weights)
    history = moegraph.History.zeros(x.shape[0], x.shape[1], x.device)
    moegraph.remember(history, ids[:, 0])
    moegraph.tally(totals, gating.status, gating.ids)
    extras = {"shared_experts": 2, "totals": totals, "num_valid": live, "pad": "skip"}
    codes = torch.arange(8 * 32 * 4, dtype=torch.int32, device=x.device).view(8, 32, 4)
    packed = moegraph.Projection(codes, None, x.new_full((8, 1, 1), 0.01))
    plain = moegraph.Projection(moegraph.ops.dequantize(codes, packed.scales, x.dtype))
    limits = {"alpha": 2.0, "gate_limit": 0.5, "up_limit": 0.25, "up_offset": 1.0}
    bias, parents = (ids, logits[:, :3]), torch.arange(x.shape[0], device=x.device) - 1
    details = {"logit_bias": bias, "logprobs": "processed", "top_logprobs": 4, "kept": True}
    details |= {"seeds": 5, "positions": 6, "top_p": top_p}
    return (
        moegraph.experts(x, *gating[:2], packed, packed, plain, num_valid=live, **limits),
        moegraph.ops.linear(x, moegraph.Projection(plain.weight[:1]), num_valid=live),
        moegraph.gate(logits, 2, shared_weight=0.5, **extras),
        moegraph.route(logits, 2, 4, keep_dropped=True, dropped_first=True, **extras),
        moegraph.sample(mixed, **details),
        moegraph.verify(mixed, ids[:, 0], parents, seeds=3, positions=parents, num_valid=live),
        moegraph.verify(mixed, ids[:, 0], parents, history=history, **details),
        totals,
        history,
        moegraph.sample(
            mixed, seeds=1, positions=2, history=history, presence_penalty=top_p, logprobs="raw"
        ),
        gating,
        alignment,
        moegraph.align(ids, logits.shape[1], 8, pad="skip", keep_dropped=True, num_valid=2),
        moegraph.sample(mixed, seeds=2**64 - 1, positions=x.shape[0], top_p=top_p),
        moegraph.filter_logits(mixed, top_k=5, logit_bias=bias),
    )


def inputs(rows, device):
    tensors = torch.randn(rows, 8), torch.randn(rows, 32), torch.tensor([rows - 1]).int()
    return [tensor.to(device) for tensor in (*tensors, torch.rand(rows))]


def test_status_names_what_a_row_held(device):
    rows = [[0, 1, -math.inf], [0, math.nan, 1], [math.nan] * 3, [0, 1, 2]]
    logits = torch.tensor(rows, device=device)
    wanted = [Status.OK, Status.NONFINITE, Status.EMPTY, Status.PADDED]
    assert moegraph.gate(logits, 2, num_valid=3).status.tolist() == wanted
    assert moegraph.sample(logits, num_valid=3).status.tolist() == wanted


@pytest.mark.parametrize(
    ("scoring", "score"),
    [
        ("softmax", lambda logits: logits.softmax(-1)),
        ("sigmoid", torch.sigmoid),
        ("sqrtsoftplus", lambda logits: torch.nn.functional.softplus(logits).sqrt()),
    ],
)
def test_forced_ids_are_weighted_by_each_scoring(scoring, score, device):
    logits = torch.randn(5, 16, device=device)
    forced = torch.rand(5, 16, device=device).argsort()[:, :3]
    gating = moegraph.gate(
        logits, 3, scoring=scoring, forced_ids=forced, renormalize=False, scale=2
    )
    assert gating.ids.tolist() == forced.tolist()
    torch.testing.assert_close(gating.weights, 2 * score(logits).gather(1, forced))


@pytest.mark.parametrize(("group_score", "ids"), [("max", [0, 1]), ("top2", [2, 3])])
def test_group_score_decides_the_group(group_score, ids, device):
    logits = torch.tensor([[2.0, -9.0, 1.9, 1.8]], device=device)
    gating = moegraph.gate(logits, 2, groups=2, top_groups=1, group_score=group_score)
    assert gating.ids.tolist() == [ids]


@pytest.mark.parametrize(("top_p_over", "kept"), [("top_k_min_p", 1), ("top_k", 2), ("all", 2)])
def test_top_p_over_decides_the_base(top_p_over, kept, device):
    logits = torch.tensor([[0.4, 0.3, 0.12, 0.1, 0.08]], device=device).log()

    def count(**filters):
        return moegraph.filter_logits(logits, top_p_over=top_p_over, **filters).isfinite().sum()

    assert count(top_k=3, min_p=0.5, top_p=0.53) == kept
    assert count(top_k=3, top_p=0.45) == (2 if top_p_over == "all" else 1)


def test_vocab_size_hides_the_last_columns(device):
    logits = torch.tensor([[1.0, 2.0, 9.0, math.nan]], device=device)
    samples = moegraph.sample(logits, temperature=0, vocab_size=2)
    assert (samples.tokens.tolist(), samples.status.tolist()) == ([1], [Status.OK])
    filtered = moegraph.filter_logits(logits, vocab_size=2)
    assert filtered.tolist() == [[1, 2, -math.inf, -math.inf]]


@pytest.mark.parametrize("rows", [0, 1, 9, 700])
def test_route_is_gate_then_align(rows, device):
    logits, bias = torch.randn(rows, 32, device=device), torch.rand(32, device=device)
    gate = {"scoring": "sigmoid", "bias": bias, "scale": 2.5, "renormalize": False}
    gate |= {"groups": 4, "top_groups": 2, "group_score": "max", "index_dtype": torch.int64}
    align = {"expert_map": torch.arange(32, device=device) - 16, "keep_dropped": True}
    both = {"num_valid": rows - 2, "is_padding": torch.rand(rows, device=device) < 0.3}
    gating = moegraph.gate(logits, 4, pad="skip", **gate, **both)
    alignment = moegraph.align(gating.ids, 32, 16, pad="skip", **align, **both)
    routed = moegraph.route(logits, 4, 16, pad="skip", **gate, **align, **both)
    assert_same(routed, (gating, alignment))


@pytest.mark.parametrize("pad", ["first", "mirror", "skip"])
def test_shared_experts_are_further_columns(pad, device):
    logits = torch.randn(5, 16, device=device)
    logits[1] = math.nan
    options = {"num_valid": 3, "pad": pad, "scale": 2.5}
    ids, weights, status = moegraph.gate(logits, 3, **options)
    live = torch.arange(5, device=device)[:, None] < 3
    shared = torch.tensor([[16, 17]] * 5, dtype=torch.int32, device=device)
    ids = torch.cat([ids, shared.where(live, -1) if pad == "skip" else shared], dim=1)
    expected = Gating(ids, torch.cat([weights, 0.25 * live.expand(5, 2)], dim=1), status)

    options |= {"shared_experts": 2, "shared_weight": 0.25}
    assert_same(moegraph.gate(logits, 3, **options), expected)
    alignment = moegraph.align(ids, 18, 4, num_valid=3, pad=pad)
    assert_same(moegraph.route(logits, 3, 4, **options), (expected, alignment))


@pytest.mark.parametrize(("rows", "live"), [(0, 0), (3, 3), (9, 6), (700, 650)])
def test_dropped_first_is_a_stable_sort_with_the_dropped_as_expert_minus_one(rows, live, device):
    logits, block = torch.randn(rows, 8, device=device), 4
    options = {"num_valid": live, "pad": "skip", "keep_dropped": True, "dropped_first": True}
    gating, alignment = moegraph.route(logits, 2, block, **options)
    assert_same(moegraph.align(gating.ids, 8, block, **options), alignment)

    flat, pairs, labels = gating.ids.flatten().cpu(), [], []
    for expert in range(-1, 8):
        pairs += (flat == expert).nonzero().flatten().tolist()
        pairs += [len(flat)] * (-len(pairs) % block)
        labels += [expert] * (len(pairs) // block - len(labels))
    assert alignment.total.tolist() == [len(pairs), labels.count(-1)]
    assert alignment.sorted_ids[: len(pairs)].tolist() == pairs
    assert alignment.block_experts[: len(labels)].tolist() == labels
    assert alignment.offsets[0] == labels.count(-1) * block


@pytest.mark.parametrize("keep_dropped", [False, True])
@pytest.mark.parametrize(("rows", "experts", "block"), [(1, 64, 16), (3, 6, 7), (50, 4, 1024)])
def test_the_capacity_allocated_is_the_least_accepted(rows, experts, block, keep_dropped, device):
    ids = torch.randint(experts, (rows, 2), device=device)
    options = {"pad": "skip", "keep_dropped": keep_dropped}
    out = moegraph.align(ids, experts, block, **options)
    with pytest.raises(ValueError, match="sorted_ids"):
        moegraph.align(
            ids, experts, block, **options, out=out._replace(sorted_ids=out.sorted_ids[1:])
        )


def test_no_rows(device):
    *_, gating, alignment, _, samples, filtered = every_operation(*inputs(0, device))
    assert (gating.ids.shape, samples.tokens.shape, filtered.shape) == ((0, 2), (0,), (0, 32))
    assert alignment.offsets.tolist() == [0] * 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_strides_and_offsets_do_not_matter(dtype, device):
    logits, x, live, top_p = inputs(6, device)
    logits, x = logits.to(dtype), x.to(dtype)

    def scatter(tensor):
        return torch.stack([tensor.t()] * 3, dim=-1)[..., 1].t()

    scattered = every_operation(scatter(logits), scatter(x), live, scatter(top_p))
    assert_same(scattered, every_operation(logits, x, live, top_p))


def test_out_is_written_in_place_and_completed(device):
    logits = torch.randn(5, 8, device=device)
    wide = torch.full((5, 4), -7, device=device)
    out = Gating(ids=wide[:, 1:3], weights=None, status=None)
    gating = moegraph.gate(logits, 2, out=out)
    assert gating.ids is out.ids
    assert_same(gating, moegraph.gate(logits, 2, index_dtype=torch.int64))
    assert (wide[:, ::3] == -7).all()

    samples = moegraph.sample(logits, temperature=0, out=Samples(wide[:, 0], None))
    assert wide[:, 0].tolist() == samples.tokens.tolist() == logits.argmax(-1).tolist()


def test_a_longer_sorted_ids_is_filled_and_gets_its_blocks(device):
    logits = torch.randn(5, 8, device=device)
    longer = torch.zeros(100, dtype=torch.int32, device=device)
    _, alignment = moegraph.route(logits, 2, 4, out=(None, Alignment(longer, *[None] * 6)))
    least = moegraph.route(logits, 2, 4)[1].sorted_ids.tolist()
    assert longer.tolist() == least + [10] * (100 - len(least))
    assert alignment.block_experts.shape == (25,)


def test_default_seeds_follow_torchs_generator(device):
    logits = torch.zeros(16, 1000, device=device)
    torch.manual_seed(1)
    first, second = moegraph.sample(logits).tokens, moegraph.sample(logits).tokens
    torch.manual_seed(1)
    assert moegraph.sample(logits).tokens.tolist() == first.tolist() != second.tolist()
    assert len(first.unique()) > 8


def test_default_seeds_are_fresh_on_every_replay(device):
    step = moegraph.graphed(lambda logits: moegraph.sample(logits).tokens, buckets=(8,))
    draws = {tuple(step(torch.zeros(8, 1000, device=device)).tolist()) for _ in range(4)}
    assert (len(draws), step.stats()["replays"]) == (4, 3)


def test_a_seed_is_64_bits_however_it_is_given(device):
    logits = torch.zeros(4, 5000, device=device)

    def draw(seeds):
        return moegraph.sample(logits, seeds=seeds, positions=torch.arange(4, device=device))[0]

    for same in (-2, torch.full((4,), -2, device=device)):
        assert draw(2**64 - 2).tolist() == draw(same).tolist()
    assert draw(2**63 + 5).tolist() != draw(5).tolist()


def test_results_do_not_depend_on_threads():
    arguments = inputs(3000, "cpu")
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = every_operation(*arguments)
        torch.set_num_threads(3)
        with ThreadPoolExecutor(2) as pool:
            for result in pool.map(lambda _: every_operation(*arguments), range(2)):
                assert_same(result, alone)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_plain_cuda_graph_gives_the_bits_of_the_host(device):
    """A launch on any stream but torch's current one would stay out of the graph."""
    static, graph = inputs(40, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        result = every_operation(*static)
    fresh = inputs(40, "cpu")
    for buffer, tensor in zip(static, fresh, strict=True):
        buffer.copy_(tensor)
    graph.replay()
    assert_same(result, every_operation(*fresh))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_first_call_of_a_process_can_be_captured(device):
    """That call also asks the device what it can run."""
    passes_alone(test_a_plain_cuda_graph_gives_the_bits_of_the_host, device)


def test_compiles_into_one_graph_for_any_row_count(device):
    torch.compiler.reset()
    compiled = torch.compile(every_operation, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (5, 7, 300):
            arguments = inputs(rows, device)
            assert_same(compiled(*arguments), every_operation(*arguments))


def test_every_operator_passes_opcheck(device):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "moegraph":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    with Record():
        every_operation(*inputs(5, device))
    assert len(dict(calls)) == 13
    for operator, args in calls:
        torch.library.opcheck(operator, args)


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, 0x7F800001), (torch.bfloat16, 0x7F81), (torch.half, 0x7C01)]
)
def test_a_signalling_nan_does_not_hide_the_peak(dtype, bits, device):
    logits = torch.tensor([[200, 0, 1, 2]], dtype=dtype, device=device)
    logits.view(torch.int32 if dtype == torch.float32 else torch.int16)[0, 1] = bits
    assert moegraph.gate(logits, 2, renormalize=False).weights.tolist() == [[1, 0]]
    assert moegraph.sample(logits[:, :2], temperature=0).status.item() == moegraph.Status.NONFINITE
