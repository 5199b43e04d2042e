# Lay out the library folder: the libraries, their headers and notices, and build.json.

set(LLAMABIND_LIB_DIR "${PROJECT_BINARY_DIR}/lib")

get_target_property(modules ggml MANUALLY_ADDED_DEPENDENCIES)
foreach(target ggml-base ggml llama mtmd llamabind ${modules})
  # The generator expression stops multi-config generators from adding a subfolder.
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "$<1:${LLAMABIND_LIB_DIR}>"
    RUNTIME_OUTPUT_DIRECTORY "$<1:${LLAMABIND_LIB_DIR}>")
  set_property(TARGET ${target} PROPERTY VERSION)
  set_property(TARGET ${target} PROPERTY SOVERSION)
endforeach()
# The loader shares libraries by name, so ours must not be named like another package's.
foreach(target ggml-base ggml llama mtmd)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME llamabind-${target})
endforeach()
if(LLAMABIND_PEERS)  # they look for the backends beside themselves
  set_target_properties(llama-bench llama-server PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "$<1:${LLAMABIND_LIB_DIR}>")
endif()
if(MINGW)  # Windows has none of GCC's own libraries
  if(CMAKE_CXX_COMPILER_TARGET)
    set(target_option --target=${CMAKE_CXX_COMPILER_TARGET})
  endif()
  foreach(name libstdc++-6.dll libgcc_s_seh-1.dll libwinpthread-1.dll)
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" ${target_option} -print-file-name=${name}
      OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
    get_filename_component(beside "${CMAKE_CXX_COMPILER}" DIRECTORY)
    foreach(candidate "${path}" "${beside}/${name}")
      if(IS_ABSOLUTE "${candidate}" AND EXISTS "${candidate}")
        configure_file("${candidate}" "${LLAMABIND_LIB_DIR}/${name}" COPYONLY)
      endif()
    endforeach()
  endforeach()
endif()

set(digests ${LLAMA_PIN})
foreach(header
    "${LLAMA_DIR}/include/llama.h"
    "${LLAMA_DIR}/ggml/include/ggml.h"
    "${LLAMA_DIR}/ggml/include/ggml-alloc.h"
    "${LLAMA_DIR}/ggml/include/ggml-backend.h"
    "${LLAMA_DIR}/ggml/include/ggml-cpu.h"
    "${LLAMA_DIR}/ggml/include/ggml-opt.h"
    "${LLAMA_DIR}/ggml/include/gguf.h"
    "${LLAMA_DIR}/tools/mtmd/mtmd.h"
    "${LLAMA_DIR}/tools/mtmd/mtmd-helper.h"
    "${PROJECT_SOURCE_DIR}/native/llamabind.h")
  get_filename_component(name "${header}" NAME)
  configure_file("${header}" "${LLAMABIND_LIB_DIR}/include/${name}" COPYONLY)
  file(SHA256 "${header}" digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 headers ${digests})
set(cuda "")
set(architectures "")
if(LLAMABIND_BACKEND STREQUAL "cuda")
  set(cuda "${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR}")
  get_target_property(architectures ggml-cuda CUDA_ARCHITECTURES)  # upstream rewrites "native" and 12X
endif()
file(CONFIGURE OUTPUT "${LLAMABIND_LIB_DIR}/build.json" @ONLY CONTENT
  [[{"pin": "@LLAMA_PIN@", "backend": "@LLAMABIND_BACKEND@", "headers": "@headers@",
 "source": "@LLAMA_SOURCE@", "left_out": "@LLAMABIND_LEFT_OUT@", "unguarded": "@LLAMABIND_UNGUARDED@",
 "cuda": "@cuda@", "cuda_architectures": "@architectures@", "toolkit": "@LLAMABIND_TOOLKIT_DIRS@"}
]])

set(notices "${LLAMABIND_LIB_DIR}/licenses")
configure_file("${LLAMA_DIR}/LICENSE" "${notices}/llama.cpp" COPYONLY)
configure_file("${LLAMA_DIR}/licenses/LICENSE-jsonhpp" "${notices}/nlohmann-json" COPYONLY)
configure_file("${LLAMA_DIR}/vendor/hash/xxhash/LICENSE" "${notices}/xxhash" COPYONLY)
configure_file("${LLAMA_DIR}/vendor/hash/sha256/LICENSE" "${notices}/sha256" COPYONLY)
configure_file("${LLAMA_DIR}/vendor/hash/rotate-bits/LICENSE.md" "${notices}/rotate-bits" COPYONLY)

# Upstream's converter, for the extra `convert`, with the templates that it reads.
set(scripts "${LLAMABIND_LIB_DIR}/scripts")
file(COPY "${LLAMA_DIR}/convert_hf_to_gguf.py" "${LLAMA_DIR}/convert_lora_to_gguf.py" "${LLAMA_DIR}/conversion"
  DESTINATION "${scripts}" FILES_MATCHING PATTERN "*.py" PATTERN __pycache__ EXCLUDE)
file(COPY "${LLAMA_DIR}/gguf-py/gguf" DESTINATION "${scripts}/gguf-py"
  FILES_MATCHING PATTERN "*.py" PATTERN scripts EXCLUDE PATTERN __pycache__ EXCLUDE)
file(COPY "${LLAMA_DIR}/models/templates" DESTINATION "${scripts}/models" FILES_MATCHING PATTERN "*.jinja")
