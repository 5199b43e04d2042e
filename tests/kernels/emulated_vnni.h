// Lets native/kernels/vnni.cpp run on a CPU without VNNI. `make test-vnni` puts this in front of it.
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>

#define _mm256_dpbusd_epi32 simde_mm256_dpbusd_epi32
