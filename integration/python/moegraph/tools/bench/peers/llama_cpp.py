"""llama.cpp's sampler chain, through libllama's C API. Rows take turns, as in its server."""

import ctypes
import ctypes.util
import subprocess
import tempfile
import weakref
from ctypes import c_bool, c_float, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moegraph.tools.bench.cases import Missing, Run, Setup
from moegraph.tools.bench.filters import Filters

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


class _ChainParams(ctypes.Structure):
    _fields_ = (("no_perf", c_bool),)


def _typed(function: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes = result, arguments
    return function


@cache
def _driver() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "draw.so"
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", "-xc", "-", "-o", str(path)]
        try:
            subprocess.run(command, input=_DRIVER, text=True, check=True)
        except FileNotFoundError:
            raise Missing("no C compiler `cc`, for the loop that fills its candidates") from None
        arguments = c_void_p, c_void_p, c_void_p, c_int32, c_int32, c_void_p, c_void_p
        return _typed(ctypes.CDLL(str(path)).draw, None, *arguments)


def sample(filters: Filters, setup: Setup) -> Run:
    if setup.dtype != torch.float32:
        raise Missing("it takes float32 only")
    try:
        llama = ctypes.CDLL(
            setup.llama_library or ctypes.util.find_library("llama") or "libllama.so"
        )
    except OSError as error:
        raise Missing(f"{error} (see --llama-library)") from None
    draw, apply = _driver(), ctypes.cast(llama.llama_sampler_apply, c_void_p)
    chain = _typed(llama.llama_sampler_chain_init, c_void_p, _ChainParams)(_ChainParams(True))
    add = _typed(llama.llama_sampler_chain_add, None, c_void_p, c_void_p)
    if filters.top_k:
        add(chain, _typed(llama.llama_sampler_init_top_k, c_void_p, c_int32)(filters.top_k))
    top_p = _typed(llama.llama_sampler_init_top_p, c_void_p, c_float, c_size_t)
    add(chain, top_p(filters.top_p, 1))
    add(chain, _typed(llama.llama_sampler_init_dist, c_void_p, c_uint32)(0))
    room = cache(lambda size: torch.empty(size, 3, dtype=torch.float32))

    def run(logits: Tensor) -> Tensor:
        rows, size = logits.shape
        tokens = torch.empty(rows, dtype=torch.int64)
        draw(apply, chain, logits.data_ptr(), rows, size, room(size).data_ptr(), tokens.data_ptr())
        return tokens

    weakref.finalize(run, _typed(llama.llama_sampler_free, None, c_void_p), chain)
    return run
