// Lets vnni.cpp and avx512.cpp run on a CPU with only AVX2. `make test-vnni` force-includes this.
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>

#include "../../native/kernels/simd.h"

#define _mm256_dpbusd_epi32 simde_mm256_dpbusd_epi32
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm256_dpwssd_epi32 simde_mm256_dpwssd_epi32
#define _mm512_dpwssd_epi32 simde_mm512_dpwssd_epi32
#define _mm512_cvtph_ps lb::kernels::widen_sixteen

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

inline vector_of<float, 16> widen_sixteen(__m256i halves) {
    vector_of<float, 16> floats;
    for (int i = 0; i < 16; i++) {
        floats[i] = _cvtsh_ss(uint16x16(halves)[i]);
    }
    return floats;
}

} // namespace lb::kernels
