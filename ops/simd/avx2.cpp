// The one file compiled for AVX2. Its headers call no inline function that other files share, or
// the linker could hand this file's copy to a processor without AVX2.

#include "simd/avx2_arithmetic.h"
#include "simd/avx2_noise.h"
#include "simd/avx2_ranking.h"
#include "simd/avx2_scans.h"

namespace moegraph::detail {

const RowKernels kAvx2Kernels = {
    .name = "avx2",
    .widen = avx2::widen,
    .narrow = avx2::narrow,
    .summarize = avx2::summarize,
    .mass = avx2::mass,
    .softmax = avx2::softmax,
    .sigmoid = avx2::sigmoid,
    .sqrt_softplus = avx2::sqrt_softplus,
    .accumulate = avx2::accumulate,
    .find = avx2::find,
    .keep = avx2::keep,
    .partition = avx2::partition,
    .cut_off = avx2::cut_off,
    .noise = avx2::noise,
    .keys = avx2::keys,
    .biased_keys = avx2::biased_keys,
    .best_two = avx2::best_two,
    .top = avx2::top,
};

}  // namespace moegraph::detail
