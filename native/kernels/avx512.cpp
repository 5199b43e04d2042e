// The matmuls in AVX-512 with VNNI. Only the panels use 512-bit vectors, because a batch of few tokens is memory-bound.
#include "float_matmul.h"
#include "vnni.h"

namespace lb::kernels {
namespace {

template <class Format> struct avx512_dot : vnni<Format, 8> {};

template <class Format> struct avx512_panel_dot : vnni<Format, 16> {};

} // namespace

kernel & avx512_matmul() { return singleton<matmul_kernel<avx512_dot, avx512_panel_dot>>(); }

const float_matmuls avx512_float_matmuls = matmuls_of_size<16>;

} // namespace lb::kernels
