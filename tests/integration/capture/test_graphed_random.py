"""Random small steps, with random edits between their calls, against the plain function."""

import os
import random
import types

import pytest
import torch
from torch import nn

import moegraph

WIDTH = 4
SEEDS = int(os.environ.get("MOEGRAPH_RANDOM_STEPS", "150"))

# A line maps x [rows, WIDTH] to another such. `s` is the state, and `slots` are distinct.
ROW_WISE = [
    "x = s.model(x)",
    "x = x * s.scale",
    "x = x + s.options.get('shift', 0)",
    "x = x @ s.adapters[s.active]",
    "x = activation(x)",
    "for stage in s.stages: x = stage(x)",
    "x = x.softmax(-1) if s.flag else x.roll(1, 1)",
    "x = x.view(len(x), 2, 2).transpose(1, 2).reshape(-1, 4)",
    "x = x + s.cache[slots]",
    "x = x + s.cache[: x.shape[0]]",
    "x = x + batch.bias",
    "x = x.clone(); x[:, 1] += 1",
    "given.mul_(0.5)",
    "s.calls.add_(1); x = x + s.calls",
    "x = x + moegraph.gate(x, 2).weights.sum(1, keepdim=True)",
    "moegraph.remember(s.history, slots % 4, requests=slots)",
    "x = x + moegraph.route(x, 2, 1)[1].counts.sum()",
    "x = in_break(x) * s.scale",
]
MIXING = [
    "x = x - x.mean(0)",
    "x = x.cumsum(0).flip(0)",
    "x = x + x[-1]",
    "x = (x @ x.T).softmax(-1) @ x",
    "s.cache[slots] = x",
    "s.cache[0] += (x + 1).sum(0) / 8",
]
# After a break, a first call that is padded cannot start over, and these are then refused.
BY_PYTHON = ["x = x / len(x)", "s.count += 1; x = x + s.count", "x = x + s.generator.random()"]

EDITS = [
    "s.scale = value",
    "s.options['shift'] = value",
    "s.options.clear()",
    "s.flag = not s.flag",
    "s.active = 1 - s.active",
    "s.adapters.reverse()",
    "s.adapters[0] = s.adapters[0] * value",
    "s.adapters[1].mul_(value)",
    "s.stages.append(torch.sin)",
    "s.stages.clear()",
    "activation = torch.cos if activation is torch.tanh else torch.tanh",
    "s.model.train(not s.model.training)",
    "s.model.append(nn.Tanh())",
    "s.model[0].weight = nn.Parameter(s.model[0].weight * value)",
    "s.model[0].bias.data = s.model[0].bias + value",
    "s.model.register_forward_hook(lambda *call: call[2] / 2)",
    "s.cache = s.cache + value",
    "batch.bias = batch.bias + value",
    "s.gain = value",
]


class Batch:
    pass


def build(lines, device, wrap):
    """The globals of a new function `fn` of these lines."""
    torch.manual_seed(0)
    s = types.SimpleNamespace(scale=0.5, gain=1.0, options={}, active=0, flag=True, count=0)
    s.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(1.0)).to(device).eval()
    s.adapters = list(torch.randn(2, WIDTH, WIDTH, device=device) / 2)
    s.stages, s.generator = [torch.neg], random.Random(0)
    s.cache, s.calls = torch.ones(16, WIDTH, device=device), torch.zeros((), device=device)
    s.history = moegraph.History.zeros(12, 4, device=device)
    batch = Batch()
    batch.bias = torch.ones(WIDTH, device=device)
    names = {"s": s, "batch": batch, "activation": torch.tanh}
    names |= {"torch": torch, "nn": nn, "moegraph": moegraph}
    names["in_break"] = moegraph.eager(lambda x: x * s.gain)
    body = "".join(f"    {line}\n" for line in ["x = given + 0", *lines, "return x"])
    exec(f"def fn(given, slots, batch):\n{body}", names)
    names["call"] = wrap(names["fn"])
    return names


def random_lines(draw):
    lines = draw.sample(ROW_WISE, draw.randint(1, 5)) + draw.sample(
        MIXING, draw.choice([0, 0, 1, 2])
    )
    draw.shuffle(lines)
    if draw.random() < 0.3 and ROW_WISE[-1] not in lines:
        lines.insert(draw.randrange(len(lines)), draw.choice(BY_PYTHON))
    return lines


@pytest.mark.filterwarnings("ignore:.*keeps changing")
@pytest.mark.parametrize("part", range(5))
def test_a_random_step_gives_what_its_function_gives(device, part):
    replays = 0
    for seed in range(part, SEEDS if device.type == "cpu" else SEEDS // 5, 5):
        draw = random.Random(seed)
        story = random_lines(draw)
        worlds = [build(story, device, wrap) for wrap in (moegraph.graphed, lambda fn: fn)]
        sizes = [draw.randint(1, 9) for _ in range(2)]
        for _ in range(12):
            if draw.random() < 0.3:
                edit, value = draw.choice(EDITS), draw.uniform(0.5, 1.5)
                story.append(f"# {edit}")
                for names in worlds:
                    run(edit, names, value)
            rows = draw.choice(sizes)
            story.append(f"# a call with {rows} rows")
            x = torch.randn(rows, WIDTH, device=device)
            slots = torch.tensor(draw.sample(range(1, 12), rows), device=device)
            outcomes = [outcome(names, x.clone(), slots) for names in worlds]
            text = "\n".join([f"seed {seed}", *story])
            torch.testing.assert_close(
                *outcomes, atol=1e-4, rtol=1e-4, msg=lambda m, text=text: f"{m}\n{text}"
            )
        replays += worlds[0]["call"].stats()["replays"]
    assert replays > 20


def run(edit, names, value):
    names["value"] = value
    exec(edit, names)


@torch.no_grad()
def outcome(names, x, slots):
    s = names["s"]
    return names["call"](x, slots, names["batch"]), x, s.cache, s.calls, s.history, s.count
