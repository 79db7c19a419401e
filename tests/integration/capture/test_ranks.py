"""Expert parallelism on two gloo ranks: each has half of the experts, and collectives are breaks.

`exchange_rows` and `decode` are the two usual layouts, and are meant to be read as examples.
"""

import datetime
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import grouped_mm

import moegraph

RANKS, EXPERTS, PICKS, WIDTH, VOCABULARY = 2, 8, 2, 16, 50
BUCKETS = (2, 4, 8)
# Step by step, the rows that each rank brings. The first three capture, and the rest replay.
ROWS = [(3, 4), (2, 0), (0, 7), (4, 0), (0, 0), (1, 2), (8, 5)]
# A router bias under which every pick goes to rank 0.
ONLY_RANK_0 = torch.tensor([9.0] * 4 + [0.0] * 4)


class Model:
    """The same weights in every process, of which a rank keeps only its own experts."""

    def __init__(self, rank=0, ranks=1):
        generator = torch.Generator().manual_seed(0)
        self.embedding = torch.randn(VOCABULARY, WIDTH, generator=generator)
        self.router = torch.randn(WIDTH, EXPERTS, generator=generator)
        self.head = torch.randn(WIDTH, VOCABULARY, generator=generator)
        experts = torch.randn(EXPERTS, WIDTH, WIDTH, generator=generator) / WIDTH**0.5

        mine = torch.arange(EXPERTS).chunk(ranks)[rank]
        self.experts = experts[mine]
        self.expert_map = torch.full((EXPERTS,), -1, dtype=torch.int32)
        self.expert_map[mine] = torch.arange(len(mine), dtype=torch.int32)

    def gate(self, x, bias=None):
        # Padded rows get the id -1, so they reach no expert on any rank.
        live = moegraph.live_rows()
        return moegraph.gate(x @ self.router, PICKS, bias=bias, num_valid=live, pad="skip")

    def my_share(self, x, ids, weights):
        """What this rank's experts add to each row. `align` drops the picks of all others."""
        alignment = moegraph.align(ids, EXPERTS, block_size=1, expert_map=self.expert_map)
        ends = alignment.offsets[1 : len(self.experts) + 1]
        y = grouped_mm(moegraph.dispatch(x, alignment), self.experts, offs=ends)
        return moegraph.combine(y, alignment, weights)


@moegraph.eager
def all_gather(*tensors):
    gathered = [t.new_empty(RANKS * len(t), *t.shape[1:]) for t in tensors]
    for everyones, mine in zip(gathered, tensors, strict=True):
        dist.all_gather_into_tensor(everyones, mine)
    return [moegraph.whole(t) for t in gathered]


@moegraph.eager
def all_reduce(share):
    if dist.is_initialized():
        dist.all_reduce(share)


def rows_of(rank, step):
    generator = torch.Generator().manual_seed(RANKS * step + rank)
    return torch.randn(ROWS[step][rank], WIDTH, generator=generator)


def exchange_rows(model, rank):
    """Each rank has rows of its own, and every rank's experts work on the rows of all."""

    @moegraph.graphed(buckets=BUCKETS)
    def layer(x):
        ids, weights, _ = model.gate(x)
        y = model.my_share(*all_gather(x, ids, weights))
        all_reduce(y)
        return y.chunk(RANKS)[rank]

    results = []
    for step, rows in enumerate(ROWS):
        # A collective needs the same shape on every rank, so the fullest one sets the bucket.
        bucket = min(size for size in BUCKETS if size >= max(rows))
        results.append(layer.in_bucket(bucket, rows_of(rank, step)))
    return results, layer.stats()


def decode(model, bias=None):
    """Every rank has all rows and draws for itself. No token is ever sent."""

    @moegraph.graphed(buckets=BUCKETS)
    def step(tokens, seeds, positions):
        x = model.embedding[tokens]
        ids, weights, _ = model.gate(x, bias)
        y = model.my_share(x, ids, weights)
        all_reduce(y)
        settings = {"temperature": 4.0, "top_p": 0.95, "num_valid": moegraph.live_rows()}
        return moegraph.sample(y @ model.head, seeds=seeds, positions=positions, **settings).tokens

    seeds = torch.tensor([11, 12, 13])
    tokens = [torch.tensor([5, 5, 5])]
    for position in range(12):
        tokens.append(step(tokens[-1], seeds, torch.full_like(seeds, position)))
    return torch.stack(tokens, dim=1)


def run_rank(rank, folder):
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(minutes=3),
    )
    try:
        torch.manual_seed(rank)  # The ranks' own generators disagree, and must not matter.
        model = Model(rank, RANKS)
        rows, stats = exchange_rows(model, rank)
        tokens = {"shared": decode(model), "lopsided": decode(model, ONLY_RANK_0)}
        torch.save({"rows": rows, "stats": stats, "tokens": tokens}, folder / f"{rank}.pt")
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    other = multiprocessing.get_context("spawn").Process(target=run_rank, args=(1, folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        other.start()
        try:
            run_rank(0, folder)
        finally:
            other.join()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("rank", range(RANKS))
def test_ranks_give_the_rows_of_one_process_also_when_one_has_none(ranks, rank):
    model = Model()
    for step, result in enumerate(ranks[rank]["rows"]):
        x = rows_of(rank, step)
        weights, ids = (x @ model.router).topk(PICKS)
        expected = torch.einsum("tk,th,tkhw->tw", weights.softmax(1), x, model.experts[ids])
        torch.testing.assert_close(result, expected)
    stats = ranks[rank]["stats"]
    assert (stats["captures"], stats["replays"], stats["eager_runs"]) == (3, 4, 0)


@pytest.mark.parametrize(("routing", "bias"), [("shared", None), ("lopsided", ONLY_RANK_0)])
def test_ranks_draw_the_tokens_of_one_process_without_talking(ranks, routing, bias):
    expected = decode(Model(), bias)
    assert len(expected.unique(dim=0)) == 3, "the rows start alike, so their seeds must part them"
    for rank in ranks:
        assert torch.equal(rank["tokens"][routing], expected)
