# Configure upstream's libraries: shared, with each backend a loadable module.

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)  # upstream's option() calls honour the variables below
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(BUILD_SHARED_LIBS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)  # wheels cannot hold symlinks
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
  set(CMAKE_INSTALL_RPATH "@loader_path")
else()
  set(CMAKE_INSTALL_RPATH "$ORIGIN")
endif()
# Unique symbols would be shared with any other llama.cpp in the process.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-gnu-unique>")
if(WIN32)
  set(CMAKE_SHARED_LIBRARY_PREFIX "")  # MinGW would add "lib"
endif()
if(MSVC)
  # The default, /EHsc, assumes that a C function never throws, and drops the catches around it.
  string(REPLACE "/EHsc" "/EHs" CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS}")
  # Without this, a mutex crashes if the process has loaded an older msvcp140.dll, as many wheels do.
  add_compile_definitions(_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  # Visual Studio's generator, which pip uses by default, would compile one file at a time.
  list(APPEND CMAKE_VS_GLOBALS UseMultiToolTask=true EnforceProcessCountAcrossBuilds=true)
endif()

set(GGML_BACKEND_DL ON)
set(GGML_OPENMP OFF)  # OpenMP hangs after fork; contexts attach ggml's own pool
set(GGML_CCACHE OFF)
set(GGML_BLAS OFF)
set(GGML_CUDA_NCCL OFF)
set(GGML_RPC ON)
set(GGML_RPC_RDMA OFF)
set(LLAMA_ALL_WARNINGS OFF)
set(LLAMA_BUILD_MTMD ON)
set(LLAMA_OPENSSL OFF)
set(LLAMA_SUBPROCESS OFF)
set(LLAMA_BUILD_NUMBER 0)
string(SUBSTRING "${LLAMA_SOURCE}${LLAMA_PIN}" 0 9 LLAMA_BUILD_COMMIT)
foreach(backend cuda vulkan metal)
  string(TOUPPER ${backend} name)
  string(COMPARE EQUAL ${backend} ${LLAMABIND_BACKEND} GGML_${name})
endforeach()
include("${CMAKE_CURRENT_LIST_DIR}/cpu.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/variants.cmake")
if(LLAMABIND_PEERS)
  foreach(part COMMON TOOLS SERVER)
    set(LLAMA_BUILD_${part} ON)
  endforeach()
  set(LLAMA_USE_PREBUILT_UI OFF)
  list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN/../lib" "$ORIGIN/../bin")  # their own libraries are in bin
endif()

add_subdirectory("${LLAMA_DIR}" llama.cpp EXCLUDE_FROM_ALL)
choose_cpu_variants()
if(GGML_CUDA)
  target_include_directories(ggml-cuda SYSTEM PRIVATE "${CUBLAS_INCLUDE_DIR}" "${NVML_INCLUDE_DIR}")
endif()

if(MINGW)  # its older headers have only the process's form of this structure, which is the same
  include(CheckSymbolExists)
  check_symbol_exists(THREAD_POWER_THROTTLING_CURRENT_VERSION windows.h has_thread_throttling)
  if(NOT has_thread_throttling)
    foreach(name STATE CURRENT_VERSION EXECUTION_SPEED)
      set_property(SOURCE "${LLAMA_DIR}/ggml/src/ggml-cpu/ggml-cpu.c" TARGET_DIRECTORY ggml APPEND
        PROPERTY COMPILE_DEFINITIONS THREAD_POWER_THROTTLING_${name}=PROCESS_POWER_THROTTLING_${name})
    endforeach()
  endif()
endif()

if(MSVC AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND TARGET ggml-cpu-alderlake)
  target_compile_options(ggml-cpu-alderlake PRIVATE -mavxvnni)  # upstream only defines the macro, which is enough for MSVC
endif()
if(LLAMABIND_TUNE)
  target_compile_options(ggml-cpu PRIVATE ${LLAMABIND_TUNE})
endif()
get_target_property(cpu_modules ggml MANUALLY_ADDED_DEPENDENCIES)
list(FILTER cpu_modules INCLUDE REGEX "^ggml-cpu")
if(NOT "kernels" IN_LIST LLAMABIND_LEFT_OUT)
  include("${CMAKE_CURRENT_LIST_DIR}/prefetch.cmake")
  include("${CMAKE_CURRENT_LIST_DIR}/kernels.cmake")
endif()

# Compile some of upstream's sources with one of our headers force-included.
function(force_include header)
  cmake_parse_arguments(arg "" "TARGET" "SOURCES" ${ARGN})
  set(path "${PROJECT_SOURCE_DIR}/native/redirect/${header}")
  set_source_files_properties(${arg_SOURCES} TARGET_DIRECTORY ${arg_TARGET} PROPERTIES
    COMPILE_OPTIONS "$<IF:$<BOOL:${MSVC}>,/FI,-include>${path}")
endfunction()
force_include(allocator.h TARGET ggml-base SOURCES "${LLAMA_DIR}/ggml/src/ggml-backend.cpp")
force_include(amx_tiles.h TARGET ggml SOURCES "${LLAMA_DIR}/ggml/src/ggml-cpu/amx/mmq.cpp")
force_include(grammar.h TARGET llama SOURCES "${LLAMA_DIR}/src/llama-grammar.cpp")
force_include(kv_cache.h TARGET llama SOURCES "${LLAMA_DIR}/src/llama-kv-cache.cpp")
if(WIN32)
  force_include(utf8_paths.h TARGET llama SOURCES "${LLAMA_DIR}/src/llama-quant.cpp")
endif()

# The parts of common/ that we call. Upstream's own target would bring its HTTP client along.
set(common "${LLAMA_DIR}/common")
file(GLOB common_sources "${common}/chat*.cpp" "${common}/json*.cpp" "${common}/ngram*.cpp"
  "${common}/jinja/*.cpp" "${common}/parsers/*.cpp")
foreach(name common fit peg-parser reasoning-budget sampling speculative trie unicode)
  list(APPEND common_sources "${common}/${name}.cpp")
endforeach()
configure_file("${common}/build-info.cpp.in" build-info.cpp)
add_library(upstream-common STATIC ${common_sources} "${CMAKE_CURRENT_BINARY_DIR}/build-info.cpp")
target_include_directories(upstream-common SYSTEM PUBLIC "${common}")
target_link_libraries(upstream-common PUBLIC llama vendor::nlohmann vendor::sheredom)
target_compile_features(upstream-common PUBLIC cxx_std_17)
set_target_properties(upstream-common PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
if(MSVC)
  target_compile_options(upstream-common PUBLIC /utf-8 /bigobj)
else()
  target_compile_options(upstream-common PRIVATE -ffunction-sections -fdata-sections)
endif()
force_include(jinja.h TARGET upstream-common SOURCES "${common}/jinja/runtime.cpp" "${common}/jinja/value.cpp")
force_include(loop_controls.h TARGET upstream-common SOURCES "${common}/jinja/parser.cpp")
force_include(schema.h TARGET upstream-common SOURCES "${common}/json-schema.cpp" "${common}/json-schema-to-grammar.cpp")
force_include(keep_logger.h TARGET upstream-common SOURCES "${common}/fit.cpp")

# Upstream's generator of tiny models, for the tests. An sdist does not carry it.
if(EXISTS "${LLAMA_DIR}/tests/test-llama-archs.cpp")
  add_executable(test-llama-archs EXCLUDE_FROM_ALL
    "${LLAMA_DIR}/tests/test-llama-archs.cpp" "${common}/log.cpp"
    "${PROJECT_SOURCE_DIR}/native/budget.cpp")  # upstream-common's loops call it
  target_link_libraries(test-llama-archs PRIVATE upstream-common)
  target_include_directories(test-llama-archs PRIVATE "${LLAMA_DIR}/tools/mtmd")
  set_target_properties(test-llama-archs PROPERTIES BUILD_WITH_INSTALL_RPATH OFF)
endif()
