# Add native/kernels to each CPU backend that has AVX2.

# They use GNU extensions, and MinGW's GCC does not align the stack for AVX.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang" AND (WIN32 OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU"))
  if(WIN32 AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
    message(WARNING "This build leaves out llamabind's CPU kernels, which need Clang on Windows. "
      "To include them, set CC=clang-cl, CXX=clang-cl and CMAKE_GENERATOR=Ninja.")
  endif()
  return()
endif()

set(kernels "${PROJECT_SOURCE_DIR}/native/kernels")
set(sanitizers -fsanitize=address,undefined)
if(MSVC)
  set(gnu /clang:)  # how clang-cl takes a flag in GCC's spelling
endif()

# Compile sources once for an instruction set, whichever backends then link them.
function(link_kernels module name)
  cmake_parse_arguments(arg "" "" "FLAGS;SOURCES" ${ARGN})
  set(objects kernels-${name})
  if(NOT TARGET ${objects})
    add_library(${objects} OBJECT EXCLUDE_FROM_ALL ${arg_SOURCES})
    target_link_libraries(${objects} PRIVATE ggml-base)
    target_include_directories(${objects} SYSTEM PRIVATE "${LLAMA_DIR}/ggml/src" "${LLAMA_DIR}/ggml/src/ggml-cpu")
    target_compile_features(${objects} PRIVATE cxx_std_17)
    target_compile_definitions(${objects} PRIVATE GGML_BACKEND_SHARED GGML_BACKEND_BUILD)
    target_compile_options(${objects} PRIVATE ${gnu}-O3 ${gnu}-ffp-contract=fast -mavx2 -mfma -mf16c ${LLAMABIND_TUNE} ${arg_FLAGS})
    set_target_properties(${objects} PROPERTIES CXX_VISIBILITY_PRESET hidden)
    if(LLAMABIND_SANITIZE)
      target_compile_options(${objects} PRIVATE ${sanitizers} -fno-sanitize-recover=all -O1 -g)
    endif()
  endif()
  target_sources(${module} PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

file(GLOB avx2_sources CONFIGURE_DEPENDS "${kernels}/*.cpp")
list(FILTER avx2_sources EXCLUDE REGEX "/(hook|vnni|avx512.*)\\.cpp$")
set(avx512_sources "${kernels}/avx512.cpp" "${kernels}/avx512_narrow.cpp")

foreach(module ${cpu_modules})
  # Upstream defines these for every compiler, whatever the flags are called.
  get_target_property(features ${module} COMPILE_DEFINITIONS)
  if(NOT "GGML_AVX512" IN_LIST features AND
      NOT ("GGML_AVX2" IN_LIST features AND "GGML_FMA" IN_LIST features AND "GGML_F16C" IN_LIST features))
    continue()
  endif()
  link_kernels(${module} avx2 SOURCES ${avx2_sources})
  if(LLAMABIND_SIMDE)  # for the tests, on a CPU without VNNI
    link_kernels(${module} simde SOURCES "${kernels}/vnni.cpp" ${avx512_sources} FLAGS -Wno-psabi
      -isystem "${LLAMABIND_SIMDE}" "SHELL:-include ${PROJECT_SOURCE_DIR}/tests/kernels/emulated_vnni.h")
    target_compile_definitions(${module} PRIVATE LB_AVX_VNNI LB_AVX512_VNNI)
  else()
    if("GGML_AVX_VNNI" IN_LIST features)
      link_kernels(${module} avx-vnni SOURCES "${kernels}/vnni.cpp" FLAGS -mavxvnni)
      target_compile_definitions(${module} PRIVATE LB_AVX_VNNI)
    endif()
    if("GGML_AVX512_VNNI" IN_LIST features)
      link_kernels(${module} avx512-vnni SOURCES ${avx512_sources} FLAGS -mavx512vl -mavx512bw -mavx512vnni)
      target_compile_definitions(${module} PRIVATE LB_AVX512_VNNI)
    endif()
  endif()
  target_sources(${module} PRIVATE "${kernels}/hook.cpp")
  set_property(TARGET ${module} PROPERTY LLAMABIND_HAS_KERNELS ON)
  if(LLAMABIND_SANITIZE)
    target_link_options(${module} PRIVATE ${sanitizers})
  endif()
endforeach()

# See native/kernels/hook.cpp. If upstream renames these functions, the build fails.
foreach(renaming ggml_backend_cpu_repack_buffer_type=lb_repack_buffer_type ggml_backend_amx_buffer_type=lb_amx_buffer_type)
  set_property(SOURCE "${LLAMA_DIR}/ggml/src/ggml-cpu/ggml-cpu.cpp" TARGET_DIRECTORY ggml APPEND PROPERTY COMPILE_DEFINITIONS
    "$<$<BOOL:$<TARGET_PROPERTY:LLAMABIND_HAS_KERNELS>>:${renaming}>")
endforeach()
