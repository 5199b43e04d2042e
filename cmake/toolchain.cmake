# Find the compilers and the backend's toolkit, or say what to install.

include(CheckLanguage)

macro(require_language language advice)
  if(NOT CMAKE_${language}_COMPILER)  # which a toolchain file sets
    check_language(${language})
  endif()
  if(NOT CMAKE_${language}_COMPILER)
    unset(CMAKE_${language}_COMPILER CACHE)  # look again next time
    message(FATAL_ERROR "${advice}")
  endif()
endmacro()

if(NOT LLAMABIND_BACKEND)
  # An Intel Mac's GPU runs Metal more slowly than its CPU runs the model, or wrongly.
  set(processor ${CMAKE_OSX_ARCHITECTURES} ${CMAKE_SYSTEM_PROCESSOR})
  if(APPLE AND processor MATCHES "^arm64")
    set(LLAMABIND_BACKEND metal)
  else()
    set(LLAMABIND_BACKEND cpu)
  endif()
endif()
if(NOT LLAMABIND_BACKEND MATCHES "^(cpu|cuda|vulkan|metal)$")
  message(FATAL_ERROR "LLAMABIND_BACKEND is '${LLAMABIND_BACKEND}'. Use cpu, cuda, vulkan or metal.")
endif()

string(CONCAT no_compiler "No working C and C++17 compiler was found. Install one: "
  "'apt install build-essential' (Debian, Ubuntu), 'dnf install gcc-c++' (Fedora), "
  "'xcode-select --install' (macOS) or the Visual Studio Build Tools (Windows). "
  "Or set LLAMABIND_LIB_DIR to a folder that build_lib.sh made elsewhere.")
require_language(C "${no_compiler}")
require_language(CXX "${no_compiler}")
enable_language(C CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC" AND CMAKE_CXX_COMPILER_ARCHITECTURE_ID STREQUAL "ARM64")
  message(FATAL_ERROR "On Arm, llama.cpp does not build with MSVC. Install Visual Studio's Clang "
    "tools, and set CC=clang-cl, CXX=clang-cl and CMAKE_GENERATOR=Ninja.")
endif()

if(LLAMABIND_BACKEND STREQUAL "cuda")
  include("${CMAKE_CURRENT_LIST_DIR}/cuda.cmake")
elseif(LLAMABIND_BACKEND STREQUAL "vulkan")
  find_package(Vulkan QUIET)
  find_package(SPIRV-Headers CONFIG QUIET)
  if(NOT Vulkan_FOUND OR NOT Vulkan_GLSLC_EXECUTABLE OR NOT SPIRV-Headers_FOUND
      OR Vulkan_VERSION VERSION_LESS 1.3.272)
    message(FATAL_ERROR "The vulkan backend needs Vulkan headers 1.3.272 or newer, the loader, glslc "
      "and SPIRV-Headers. Install the Vulkan SDK, or 'libvulkan-dev glslc spirv-headers' (Ubuntu 24.04), "
      "or conda-forge's 'libvulkan-headers libvulkan-loader shaderc spirv-headers' and set CMAKE_PREFIX_PATH.")
  endif()
elseif(LLAMABIND_BACKEND STREQUAL "metal" AND NOT APPLE)
  message(FATAL_ERROR "The metal backend needs macOS. Use LLAMABIND_BACKEND=cpu, cuda or vulkan here.")
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER AND NOT MSVC)
  # Relative paths let several checkouts share one cache.
  set(launcher "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${CCACHE}")
  set(CMAKE_C_COMPILER_LAUNCHER ${launcher})
  set(CMAKE_CXX_COMPILER_LAUNCHER ${launcher})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${launcher})
endif()
