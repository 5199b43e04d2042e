# Make sure that LLAMA_DIR holds llama.cpp: the pinned commit, or what LLAMABIND_LLAMA_CPP names.
#
# LLAMA_SOURCE is empty for the pinned commit. Otherwise it identifies the source, including any edits.

set(wanted "")
if(LLAMABIND_LLAMA_CPP AND NOT SKBUILD_STATE STREQUAL "sdist")
  # pip changes its directory, and leaves PWD as the user's shell had it.
  foreach(base "${PROJECT_SOURCE_DIR}" "$ENV{PWD}")
    file(REAL_PATH "${LLAMABIND_LLAMA_CPP}" path BASE_DIRECTORY "${base}" EXPAND_TILDE)
    if(EXISTS "${path}/include/llama.h")
      set(wanted "${path}")
    endif()
  endforeach()
  if(wanted)
    set(LLAMA_DIR "${wanted}")
  elseif(LLAMABIND_LLAMA_CPP MATCHES "^[A-Za-z0-9][A-Za-z0-9._-]*$" AND NOT IS_DIRECTORY "${path}")
    set(wanted "${LLAMABIND_LLAMA_CPP}")
    set(LLAMA_DIR "${PROJECT_BINARY_DIR}/llama.cpp-${wanted}")
  else()
    message(FATAL_ERROR "LLAMABIND_LLAMA_CPP is '${LLAMABIND_LLAMA_CPP}', which has no include/llama.h. "
      "Give the folder of a llama.cpp checkout, or one of upstream's tags or full commit ids.")
  endif()
endif()

if(NOT EXISTS "${LLAMA_DIR}/CMakeLists.txt")
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  message(STATUS "Fetching llama.cpp into ${LLAMA_DIR}")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_source.py" "${LLAMA_DIR}" ${wanted}
    RESULT_VARIABLE failed ERROR_VARIABLE reason)
  if(failed)
    message(FATAL_ERROR "${reason}")
  endif()
endif()

set(head "")
set(edits "")
find_package(Git QUIET)
if(Git_FOUND AND EXISTS "${LLAMA_DIR}/.git")  # the copy in an sdist has none
  set(git "${GIT_EXECUTABLE}" "--git-dir=${LLAMA_DIR}/.git" "--work-tree=${LLAMA_DIR}")
  execute_process(COMMAND ${git} rev-parse HEAD OUTPUT_VARIABLE head OUTPUT_STRIP_TRAILING_WHITESPACE)
  execute_process(COMMAND ${git} status --porcelain OUTPUT_VARIABLE edits)
  if(NOT wanted AND NOT head STREQUAL LLAMA_PIN)
    message(FATAL_ERROR "${LLAMA_DIR} is at '${head}', but the pinned commit is ${LLAMA_PIN}. Check that out, "
      "or empty the folder and build again. To build it as it is, set LLAMABIND_LLAMA_CPP to its path.")
  endif()
endif()

set(LLAMA_SOURCE "")
if(edits OR (wanted AND NOT head STREQUAL LLAMA_PIN))
  set(digests "")
  foreach(folder common ggml include src tools/mtmd)
    file(GLOB_RECURSE files "${LLAMA_DIR}/${folder}/*")
    foreach(file ${files})
      file(SHA256 "${file}" digest)
      string(APPEND digests ${digest})
    endforeach()
  endforeach()
  string(SHA256 digest "${digests}")
  string(SUBSTRING ${digest} 0 16 digest)
  string(STRIP "${head} content ${digest}" LLAMA_SOURCE)
endif()
