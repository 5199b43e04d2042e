# Have GCC add prefetches to the x86 kernels that stream the weights.
#
# They read several rows at once, which the CPU's own prefetcher follows badly, so a step of a few
# tokens spends most of its time waiting for memory. docs/performance.md has the figures.

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  return()
endif()

# `latency` sets how far ahead. The other parameters turn off GCC's reasons to skip or unroll a loop.
function(prefetch latency)
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY ggml APPEND PROPERTY COMPILE_OPTIONS
    -fprefetch-loop-arrays --param=prefetch-latency=${latency} --param=simultaneous-prefetches=10000
    --param=min-insn-to-prefetch-ratio=0 --param=prefetch-min-insn-to-mem-ratio=0
    --param=max-unrolled-insns=1)
endfunction()

set(kernels "${LLAMA_DIR}/ggml/src/ggml-cpu")
prefetch(5000 "${kernels}/arch/x86/quants.c" "${kernels}/arch/x86/repack.cpp")
prefetch(2000 "${kernels}/vec.cpp")

# The matrix kernels are compiled both ways, and `chooser` takes over their entry point.
set(chooser "${PROJECT_SOURCE_DIR}/native/redirect/sgemm_chooser.cpp")
prefetch(16000 "${chooser}")  # far enough to reach the next four rows of a narrow model
set_property(SOURCE "${kernels}/llamafile/sgemm.cpp" TARGET_DIRECTORY ggml APPEND PROPERTY
  COMPILE_DEFINITIONS llamafile_sgemm=sgemm_plain)
foreach(module ${cpu_modules})
  target_sources(${module} PRIVATE "${chooser}")
endforeach()
