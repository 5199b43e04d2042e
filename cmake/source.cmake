# Make sure that LLAMA_DIR holds the pinned commit.

if(NOT EXISTS "${LLAMA_DIR}/CMakeLists.txt")
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  message(STATUS "Fetching llama.cpp ${LLAMA_PIN}")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_source.py" "${LLAMA_DIR}"
    RESULT_VARIABLE failed ERROR_VARIABLE reason)
  if(failed)
    message(FATAL_ERROR "${reason}")
  endif()
endif()

# The copy in an sdist has no .git.
find_package(Git QUIET)
if(Git_FOUND AND EXISTS "${LLAMA_DIR}/.git")
  execute_process(COMMAND "${GIT_EXECUTABLE}" "--git-dir=${LLAMA_DIR}/.git" rev-parse HEAD
    OUTPUT_VARIABLE head OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT head STREQUAL LLAMA_PIN)
    message(FATAL_ERROR "${LLAMA_DIR} is at '${head}', but the pin is ${LLAMA_PIN}. "
      "Check out the pin there, or empty the folder and build again.")
  endif()
endif()
