# Leave out the CPU variants that the compiler cannot build, such as Arm's SME before GCC 14, and
# those that LLAMABIND_CPU_VARIANTS does not match.
#
# Upstream has no option for that. It makes ggml depend on each variant, so we defer that call.

include(CheckCXXCompilerFlag)

function(add_dependencies target)
  if(target STREQUAL "ggml" AND ARGN MATCHES "^ggml-cpu-")
    set_property(GLOBAL APPEND PROPERTY LLAMABIND_OFFERED_VARIANTS ${ARGN})
  else()
    _add_dependencies(${target} ${ARGN})
  endif()
endfunction()

# Call this once upstream's targets exist.
function(choose_cpu_variants)
  set(CMAKE_REQUIRED_QUIET ON)
  get_property(offered GLOBAL PROPERTY LLAMABIND_OFFERED_VARIANTS)
  foreach(variant ${offered})
    string(REPLACE "ggml-cpu-" "" name ${variant})
    if(NOT name MATCHES "^(${LLAMABIND_CPU_VARIANTS})$")
      continue()
    endif()
    get_target_property(flags ${variant} COMPILE_OPTIONS)
    list(FILTER flags INCLUDE REGEX "^(-m|/arch)")
    list(JOIN flags " " flags)
    string(MAKE_C_IDENTIFIER "can_build_${name}" can_build)
    check_cxx_compiler_flag("${flags}" ${can_build})
    if(${can_build})
      _add_dependencies(ggml ${variant})
    else()
      message(WARNING "The CPU variant ${name} is left out, since this compiler lacks '${flags}'.")
    endif()
  endforeach()
endfunction()
