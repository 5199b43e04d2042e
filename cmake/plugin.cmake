# Put one GPU backend's module into a wheel of its own. The projects in plugins/ use this file.

file(READ "${LLAMABIND_LIB_DIR}/build.json" build)
string(JSON cuda GET "${build}" cuda)
if(cuda AND NOT cuda MATCHES "^13\\.")  # the wheel's label and dependencies name that version
  message(FATAL_ERROR "llamabind-cuda is built with CUDA 13, and this is CUDA ${cuda}. To use this toolkit, "
    "build the backend into llamabind itself: run `LLAMABIND_BACKEND=cuda pip install .` in the checkout.")
endif()

add_custom_target(plugin)
if(TARGET ggml-${LLAMABIND_BACKEND})  # otherwise the folder is prebuilt
  add_dependencies(plugin ggml-${LLAMABIND_BACKEND})
endif()

set(package llamabind_${LLAMABIND_BACKEND})
set(module libggml-${LLAMABIND_BACKEND}.so)
if(WIN32)
  set(module ggml-${LLAMABIND_BACKEND}.dll)
endif()
file(WRITE "${PROJECT_BINARY_DIR}/__init__.py"
  "\"\"\"llamabind loads its ${LLAMABIND_BACKEND} backend from this folder.\"\"\"\n")
install(FILES "${PROJECT_BINARY_DIR}/__init__.py" "${LLAMABIND_LIB_DIR}/build.json" DESTINATION ${package})
install(PROGRAMS "${LLAMABIND_LIB_DIR}/${module}" DESTINATION ${package})
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION "${SKBUILD_METADATA_DIR}/licenses")
install(FILES "${LLAMABIND_LIB_DIR}/licenses/llama.cpp" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/bundled")
