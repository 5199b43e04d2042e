// Lets the VNNI and AVX-512 kernels run on a CPU with only AVX2. `make test-vnni` force-includes this.
#include <immintrin.h>

// SIMDe then gives its functions the intrinsics' own names.
#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512BW_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512VL_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512VNNI_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "../../native/kernels/simd.h"

namespace lb::kernels {

// No register can hold these.
inline vector_of<long long, 8> pinned(vector_of<long long, 8> value) { return value; }
inline vector_of<uint32_t, 16> pinned(vector_of<uint32_t, 16> value) { return value; }
inline vector_of<float, 16>    pinned(vector_of<float, 16> value) { return value; }

inline vector_of<float, 16> fmadd(vector_of<float, 16> a, vector_of<float, 16> b, vector_of<float, 16> c) {
    for (int i = 0; i < 16; i++) {
        c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    }
    return c;
}

} // namespace lb::kernels
