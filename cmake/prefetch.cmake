# Compile upstream's small-matrix kernels a second time, with prefetches from GCC. They handle the types
# and CPUs that native/kernels does not.
#
# They read several rows at once, which the CPU's own prefetcher follows badly, so a step of a few
# tokens spends most of its time waiting for memory.

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  return()
endif()

# The latency makes prefetches reach four rows ahead in a small model. The other parameters turn off GCC's reasons
# to skip or unroll a loop.
set(chooser "${PROJECT_SOURCE_DIR}/native/redirect/sgemm_chooser.cpp")
set_property(SOURCE "${chooser}" TARGET_DIRECTORY ggml APPEND PROPERTY COMPILE_OPTIONS
  -fprefetch-loop-arrays --param=prefetch-latency=16000 --param=simultaneous-prefetches=10000
  --param=min-insn-to-prefetch-ratio=0 --param=prefetch-min-insn-to-mem-ratio=0
  --param=max-unrolled-insns=1)

# `chooser` takes over the entry point.
set_property(SOURCE "${LLAMA_DIR}/ggml/src/ggml-cpu/llamafile/sgemm.cpp" TARGET_DIRECTORY ggml APPEND PROPERTY
  COMPILE_DEFINITIONS llamafile_sgemm=sgemm_plain)
foreach(module ${cpu_modules})
  target_sources(${module} PRIVATE "${chooser}")
endforeach()
