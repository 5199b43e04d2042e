# Add native/kernels to each CPU backend that has AVX2.

if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")  # they have not run there
  return()
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/native/kernels/*.cpp")
# The code is the same in every variant, whatever else its CPU has.
set_source_files_properties(${kernel_sources} TARGET_DIRECTORY ggml PROPERTIES
  COMPILE_OPTIONS "-O3;-mno-avx512f;-fvisibility=hidden")
if(LLAMABIND_SANITIZE)
  set_property(SOURCE ${kernel_sources} TARGET_DIRECTORY ggml APPEND PROPERTY COMPILE_OPTIONS
    -fsanitize=address,undefined -fno-sanitize-recover=all -g)
endif()

foreach(module ${cpu_modules})
  get_target_property(flags ${module} COMPILE_OPTIONS)
  if("-mavx2" IN_LIST flags AND "-mfma" IN_LIST flags AND "-mf16c" IN_LIST flags)
    target_sources(${module} PRIVATE ${kernel_sources})
    set_property(TARGET ${module} PROPERTY LLAMABIND_HAS_KERNELS ON)
    if(LLAMABIND_SANITIZE)
      target_link_options(${module} PRIVATE -fsanitize=address,undefined)
    endif()
  endif()
endforeach()

# See native/kernels/hook.cpp. If upstream renames this function, the link fails.
set_property(SOURCE "${LLAMA_DIR}/ggml/src/ggml-cpu/ggml-cpu.cpp" TARGET_DIRECTORY ggml APPEND PROPERTY COMPILE_DEFINITIONS
  "$<$<BOOL:$<TARGET_PROPERTY:LLAMABIND_HAS_KERNELS>>:ggml_backend_cpu_repack_buffer_type=lb_repack_buffer_type>")
