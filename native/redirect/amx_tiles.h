// Included ahead of upstream's AMX matmuls, which can run on tiles that are not configured. That is an illegal
// instruction, and it has two causes:
// - GCC 12's intrinsic says that it reads 8 bytes of the 64, so the stores to the others are optimized away.
// - Upstream configures each thread once, but any library may release the tiles, as torch does. Returning here keeps
//   upstream from noting that it is done.
#if defined(__AMX_INT8__) && defined(__GNUC__)
#include <immintrin.h>

#undef _tile_loadconfig
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)) : "memory"); return
#endif
