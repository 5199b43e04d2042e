// The products in AVX-512 with VNNI. Only the panels use its whole width, since a step of few tokens waits for memory.
#include "float_product.h"
#include "vnni.h"

namespace lb::kernels {
namespace {

template <class Format> struct avx512_dot : vnni<Format, 8> {};

template <class Format> struct avx512_band : vnni<Format, 16> {};

} // namespace

kernel & avx512_matmul() { return only<matmul<avx512_dot, avx512_band>>(); }

const float_products avx512_float_products = products_of_size<16>;

} // namespace lb::kernels
