// The products in AVX-VNNI.
#include "vnni.h"

namespace lb::kernels {
namespace {

template <class Format> struct vnni_dot : vnni<Format, 8> {};

} // namespace

kernel & vnni_matmul() { return only<matmul<vnni_dot>>(); }

} // namespace lb::kernels
