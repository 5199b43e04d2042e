# Put the library folder, and the declarations generated from it, into the wheel.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/generate_ffi.py"
    "${LLAMABIND_LIB_DIR}" "${PROJECT_BINARY_DIR}/_ffi.py"
  COMMAND_ERROR_IS_FATAL ANY)
install(FILES "${PROJECT_BINARY_DIR}/_ffi.py" DESTINATION llamabind/capi)
install(DIRECTORY "${LLAMABIND_LIB_DIR}/" DESTINATION llamabind/capi/native USE_SOURCE_PERMISSIONS)
install(DIRECTORY "${LLAMABIND_LIB_DIR}/licenses/" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/bundled")
