# Accept a prebuilt library folder only if it belongs to this source tree.

if(NOT EXISTS "${LLAMABIND_LIB_DIR}/build.json")
  message(FATAL_ERROR "LLAMABIND_LIB_DIR (${LLAMABIND_LIB_DIR}) has no build.json. "
    "Give the folder that build_lib.sh prints, such as build/cpu/lib.")
endif()
file(READ "${LLAMABIND_LIB_DIR}/build.json" build)
string(JSON built_pin GET "${build}" pin)
string(JSON built_backend GET "${build}" backend)
file(SHA256 "${LLAMABIND_LIB_DIR}/include/llamabind.h" built_header)
file(SHA256 "${PROJECT_SOURCE_DIR}/native/llamabind.h" our_header)

# A plug-in contains none of our code, so it stays valid until the pinned commit changes.
if(NOT built_pin STREQUAL LLAMA_PIN OR NOT (LLAMABIND_PLUGIN OR built_header STREQUAL our_header))
  message(FATAL_ERROR "${LLAMABIND_LIB_DIR} was built from another version of llamabind. "
    "Run build_lib.sh again.")
elseif(LLAMABIND_BACKEND AND NOT LLAMABIND_BACKEND STREQUAL built_backend)
  message(FATAL_ERROR "LLAMABIND_BACKEND is ${LLAMABIND_BACKEND}, but ${LLAMABIND_LIB_DIR} was built "
    "for ${built_backend}. Unset one of the two variables.")
endif()
