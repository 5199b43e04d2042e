// The matmuls in AVX-VNNI.
#include "vnni.h"

namespace lb::kernels {
namespace {

template <class Format> struct vnni_dot : vnni<Format, 8> {};

} // namespace

kernel & vnni_matmul() { return singleton<matmul_kernel<vnni_dot>>(); }

} // namespace lb::kernels
