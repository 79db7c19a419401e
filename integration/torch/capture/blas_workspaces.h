#pragma once

#include "moegraph/stream.h"

namespace moegraph::python {

// Frees the cuBLAS workspaces that torch keeps for `stream`, and no others.
//
// Only for torch 2.10 and 2.11, whose tables it edits: they offer no such call. Later releases do
// this themselves when they destroy a graph that was captured on the stream.
void free_blas_workspaces(CUstream_st* stream);

}  // namespace moegraph::python
