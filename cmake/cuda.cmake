# Find the CUDA Toolkit and its parts, or say what to install.

include("${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake")

find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(FATAL_ERROR "The cuda backend needs the CUDA Toolkit, and nvcc was not found. "
    "Install NVIDIA's cuda-toolkit package, then put nvcc on PATH or set CUDAToolkit_ROOT.")
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})  # or CMake looks only on PATH
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()

if(CMAKE_GENERATOR MATCHES "Visual Studio")
  message(WARNING "Visual Studio's generator compiles CUDA one file at a time. Run pip from the "
    "x64 Native Tools Command Prompt, where it uses Ninja.")
endif()

# Parts that the toolkit lacks may be in NVIDIA's Python packages. For example, torch installs cuBLAS.
find_package(Python QUIET COMPONENTS Interpreter)
set(major ${CUDAToolkit_VERSION_MAJOR})
file(TO_CMAKE_PATH "$ENV{CMAKE_PREFIX_PATH}" packages)
list(APPEND packages ${CMAKE_PREFIX_PATH} ${Python_SITEARCH})
list(TRANSFORM packages APPEND /nvidia/cu${major})
foreach(name cublas cublasLt)
  find_library(CUDA_${name}_LIBRARY lib${name}.so.${major} HINTS ${packages} PATH_SUFFIXES lib NO_DEFAULT_PATH)
endforeach()
find_path(CUBLAS_INCLUDE_DIR cublas_v2.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${packages} PATH_SUFFIXES include)
find_path(NVML_INCLUDE_DIR nvml.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${packages} PATH_SUFFIXES include)
if(NOT CUDA_cublas_LIBRARY OR NOT CUBLAS_INCLUDE_DIR)
  message(FATAL_ERROR "The CUDA Toolkit at ${CUDAToolkit_BIN_DIR} has no cuBLAS. "
    "Install NVIDIA's libcublas-dev package of the same version.")
elseif(NOT NVML_INCLUDE_DIR)
  message(FATAL_ERROR "The CUDA Toolkit at ${CUDAToolkit_BIN_DIR} has no nvml.h. "
    "Install NVIDIA's cuda-nvml-dev package of the same version.")
endif()

if(NOT TARGET CUDA::cuda_driver)
  string(CONCAT no_stub "The CUDA Toolkit at ${CUDAToolkit_BIN_DIR} has no driver library to link with, which "
    "the virtual-memory pool needs to use less GPU memory. Install NVIDIA's cuda-driver-dev package")
  if(LLAMABIND_PORTABLE AND NOT GGML_CUDA_NO_VMM)
    message(FATAL_ERROR "${no_stub}, or pass -DGGML_CUDA_NO_VMM=ON.")
  endif()
  message(WARNING "${no_stub}. This build will not use that pool.")
  set(GGML_CUDA_NO_VMM ON)
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  choose_cuda_architectures("${CUDAToolkit_NVCC_EXECUTABLE}" CMAKE_CUDA_ARCHITECTURES)
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)  # upstream would ignore the variable
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()

# Record where the loader can find this toolkit's libraries, unless the build is for other machines.
set(LLAMABIND_TOOLKIT_DIRS "")
if(WIN32 AND NOT LLAMABIND_PORTABLE)
  set(LLAMABIND_TOOLKIT_DIRS "${CUDAToolkit_BIN_DIR}" "${CUDAToolkit_BIN_DIR}/x64")
elseif(NOT LLAMABIND_PORTABLE)
  foreach(library "${CUDA_cudart_LIBRARY}" "${CUDA_cublas_LIBRARY}")
    get_filename_component(folder "${library}" DIRECTORY)
    list(APPEND LLAMABIND_TOOLKIT_DIRS "${folder}")
  endforeach()
  list(REMOVE_DUPLICATES LLAMABIND_TOOLKIT_DIRS)
endif()
