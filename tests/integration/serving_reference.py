"""What a request must be answered with, worked out alone and without a cache or a graph."""

import torch

import moegraph
from tiny_models import VOCABULARY, build

# Its embedding is NaN, and so is all that follows it in a request.
POISON = VOCABULARY - 1


def poisoned(family, device="cpu", **overrides):
    """A tiny model that never draws POISON itself."""
    model = build(family, device, tie_word_embeddings=False, **overrides)
    with torch.no_grad():
        embeddings = model.get_input_embeddings().weight
        embeddings[POISON] = torch.nan
        # One channel is positive for every token, and counts against POISON alone.
        embeddings[:, 0] = 0.1
        for name, weights in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj", "down_proj.weight")):
                weights[..., 0, :] = 0
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[POISON, 0] = -1e5
    return model


def prompt(length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, POISON, (length,), generator=generator).tolist()


@torch.no_grad()
def answer(model, tokens, count, temperature=0.0, seed=0, **settings):
    history = moegraph.History.zeros(1, VOCABULARY, model.device)
    tokens = torch.tensor(tokens, device=model.device)
    moegraph.remember(history, tokens, requests=torch.zeros_like(tokens), prompt=True)
    settings |= {"temperature": temperature, "seeds": seed, "history": history}
    for position in range(count):
        logits = model(tokens[None]).logits[:, -1]
        drawn, status = moegraph.sample(logits, positions=position, **settings)
        assert status == moegraph.Status.OK
        moegraph.remember(history, drawn)
        tokens = torch.cat([tokens, drawn])
    return tokens[-count:].tolist()
