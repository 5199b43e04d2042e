# `make peers` builds llama.cpp as it is but for this. Built by GCC 12, its AMX products would end the process.
cmake_language(DEFER CALL set_property SOURCE "${CMAKE_SOURCE_DIR}/ggml/src/ggml-cpu/amx/mmq.cpp" TARGET_DIRECTORY ggml
  PROPERTY COMPILE_OPTIONS "-include${CMAKE_SOURCE_DIR}/../../native/redirect/amx_tiles.h")
