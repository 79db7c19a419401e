"""llama.cpp's sampler chain and its decoding, through llama-cpp-python's bindings of the C API."""

import ctypes
import logging
import os
import weakref
from contextlib import ExitStack
from ctypes import c_int32, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from moegraph.tools.bench.c_loops import compiled
from moegraph.tools.bench.cases import Missing, Run, Setup
from moegraph.tools.bench.filters import Filters
from moegraph.tools.bench.peers import gguf_file

NAME = "llama.cpp"

# The library fills its candidates only from a loaded model's context. Filling them from Python
# would charge it for time that its users do not pay, so this loop is compiled on the spot.
_DRIVER = """
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
typedef struct { int32_t id; float logit, p; } Candidate;
typedef struct { Candidate* data; size_t size; int64_t selected; bool sorted; } Candidates;

void draw(void (*apply)(void*, Candidates*), void* chain, const float* restrict logits,
          int32_t rows, int32_t size, Candidate* restrict room, int64_t* tokens) {
  for (int32_t row = 0; row < rows; ++row, logits += size) {
    for (int32_t id = 0; id < size; ++id) room[id] = (Candidate){id, logits[id], 0};
    Candidates candidates = {room, size, -1, false};
    apply(chain, &candidates);
    tokens[row] = candidates.data[candidates.selected].id;
  }
}
"""


def _library() -> Any:
    try:
        import llama_cpp
    except ImportError as error:
        raise Missing(f"{error}: pip install llama-cpp-python gguf") from None
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    return llama_cpp


def sample(filters: Filters, setup: Setup) -> Run:
    """Rows take turns, as in its server."""
    if setup.dtype != torch.float32:
        raise Missing("it takes float32 only")
    llama, draw = _library(), compiled(_DRIVER).draw
    draw.argtypes = c_void_p, c_void_p, c_void_p, c_int32, c_int32, c_void_p, c_void_p
    apply = ctypes.cast(llama.llama_sampler_apply, c_void_p)
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    if filters.top_k:
        llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_k(filters.top_k))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_p(filters.top_p, 1))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(0))
    room = cache(lambda size: torch.empty(size, 3, dtype=torch.float32))

    def run(logits: Tensor) -> Tensor:
        rows, size = logits.shape
        tokens = torch.empty(rows, dtype=torch.int64)
        draw(apply, chain, logits.data_ptr(), rows, size, room(size).data_ptr(), tokens.data_ptr())
        return tokens

    weakref.finalize(run, llama.llama_sampler_free, chain)
    return run


def decode(model: Any, prompt: Tensor, most_tokens: int, cleanup: ExitStack) -> Run:
    """Caches all of `prompt` but its last token. The result goes on greedily by so many tokens."""
    from numpy.ctypeslib import as_array

    llama, (rows, length) = _library(), prompt.shape
    context = _open(llama, model, rows, length + most_tokens, cleanup)
    batch = llama.llama_batch_init(rows * length, 0, 1)
    cleanup.callback(llama.llama_batch_free, batch)

    def feed(tokens: list[list[int]], start: int) -> Tensor:
        """Gives each row's next token."""
        width = len(tokens[0])
        batch.n_tokens = rows * width
        for at in range(batch.n_tokens):
            row, column = divmod(at, width)
            batch.token[at], batch.pos[at] = tokens[row][column], start + column
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
            batch.logits[at] = column == width - 1
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = as_array(llama.llama_get_logits(context), (rows, model.config.vocab_size))
        return torch.from_numpy(logits.argmax(1, keepdims=True))

    def run(new_tokens: int) -> Tensor:
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), -1, length - 1, -1)
        parts = [prompt]
        for step in range(new_tokens):
            parts.append(feed(parts[-1][:, -1:].tolist(), length - 1 + step))
        return torch.cat(parts, dim=1)

    feed(prompt[:, :-1].tolist(), 0)
    return run


def _open(llama: Any, model: Any, rows: int, length: int, cleanup: ExitStack) -> Any:
    """A context with its default settings, on torch's count of threads."""
    llama.llama_backend_init()
    settings = llama.llama_model_default_params()
    settings.n_gpu_layers = 0
    path = os.fsencode(gguf_file.of_granite(model).name)
    if not (weights := llama.llama_model_load_from_file(path, settings)):
        raise RuntimeError("it could not load the GGUF file")
    cleanup.callback(llama.llama_model_free, weights)

    settings = llama.llama_context_default_params()
    settings.n_seq_max, settings.n_batch = rows, rows * length
    settings.n_ctx = rows * (length + -length % 256)  # each row's share has to be such a multiple
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    if not (context := llama.llama_init_from_model(weights, settings)):
        raise RuntimeError("it could not make a context")
    cleanup.callback(llama.llama_free, context)
    return context
