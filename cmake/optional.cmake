# With a llama.cpp other than the pinned one, find our files that do not compile and our patches that do not apply.
#
# With the pinned commit this file does nothing, so that any such failure stops the build.

set(LLAMABIND_LEFT_OUT "")
set(LLAMABIND_UNGUARDED "")
if(NOT LLAMA_SOURCE)
  return()
endif()
message(WARNING "This llama.cpp (${LLAMA_SOURCE}) is not the pinned commit, so llamabind has not been tested with it.")

# Sets `compiles`, and writes the compiler's messages to parts/NAME.log.
function(try_sources name)
  cmake_parse_arguments(arg "" "" "SOURCES;FLAGS" ${ARGN})
  set(includes include src common vendor tools/mtmd ggml/include ggml/src ggml/src/ggml-cpu)
  list(TRANSFORM includes PREPEND "${LLAMA_DIR}/")
  list(TRANSFORM arg_SOURCES PREPEND "${PROJECT_SOURCE_DIR}/native/")
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(compiles "${PROJECT_BINARY_DIR}/parts/${name}" SOURCES ${arg_SOURCES} CXX_STANDARD 17
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${includes}" COMPILE_DEFINITIONS -DLLAMABIND_BUILD ${arg_FLAGS} OUTPUT_VARIABLE output)
  file(WRITE "${PROJECT_BINARY_DIR}/parts/${name}.log" "${output}")
endfunction()

function(try_part part)
  try_sources(${part} ${ARGN})
  if(NOT compiles)
    message(WARNING "The part '${part}' is left out, since it does not compile with this llama.cpp. "
      "The compiler's messages are in ${PROJECT_BINARY_DIR}/parts/${part}.log")
    set(LLAMABIND_LEFT_OUT ${LLAMABIND_LEFT_OUT} ${part} PARENT_SCOPE)
  endif()
endfunction()

# No other native file calls these. llamabind/capi/_parts.py says what each is for.
set(optional fit layers media mtp)

# Any other file would stop the build, but only after minutes of compiling llama.cpp.
file(GLOB sources RELATIVE "${PROJECT_SOURCE_DIR}/native" "${PROJECT_SOURCE_DIR}/native/*.cpp")
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  if(name IN_LIST optional)
    continue()
  endif()
  try_sources(${name} SOURCES ${source})
  if(NOT compiles)
    # pip deletes the build folder, and the log with it.
    file(STRINGS "${PROJECT_BINARY_DIR}/parts/${name}.log" error REGEX "error[: ]" LIMIT_COUNT 1 ENCODING UTF-8)
    message(FATAL_ERROR "native/${source} does not compile with the llama.cpp in ${LLAMA_DIR}. llamabind uses "
      "private headers of llama.cpp, so LLAMABIND_LLAMA_CPP works only with commits close to the pinned one, ${LLAMA_PIN}. "
      "Choose a commit nearer to it, or unset the variable. The first error was:\n ${error}")
  endif()
endforeach()

foreach(part ${optional})
  try_part(${part} SOURCES ${part}.cpp)
endforeach()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$" AND CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  file(GLOB sources RELATIVE "${PROJECT_SOURCE_DIR}/native" "${PROJECT_SOURCE_DIR}/native/kernels/*.cpp")
  list(REMOVE_ITEM sources kernels/vnni.cpp kernels/avx512.cpp kernels/avx512_narrow.cpp)  # they use no more of upstream than avx2.cpp does
  try_part(kernels SOURCES ${sources} redirect/sgemm_chooser.cpp FLAGS -mavx2 -mfma -mf16c)
endif()

# A patch (a "guard" in assumptions.json) redefines a name in one of upstream's files. If upstream has removed that name,
# everything still compiles, but the patch does nothing.
file(READ "${CMAKE_CURRENT_LIST_DIR}/assumptions.json" assumptions)
string(JSON count LENGTH "${assumptions}")
foreach(number RANGE 1 ${count})
  math(EXPR index "${number} - 1")
  string(JSON entry GET "${assumptions}" ${index})
  string(JSON is_guard ERROR_VARIABLE is_other GET "${entry}" guard)
  if(NOT is_other)
    foreach(key ours upstream text assumes)
      string(JSON ${key} GET "${entry}" ${key})
    endforeach()
    set(content "")
    if(EXISTS "${LLAMA_DIR}/${upstream}")
      file(READ "${LLAMA_DIR}/${upstream}" content)
    endif()
    string(FIND "${content}" "${text}" place)
    if(place EQUAL -1)
      message(WARNING "The patch in ${ours} may not work: ${upstream} no longer has '${text}'. It assumes: ${assumes}")
      list(APPEND LLAMABIND_UNGUARDED ${ours})
    endif()
  endif()
endforeach()
