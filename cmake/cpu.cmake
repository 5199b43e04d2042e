# Choose the CPU backend's instruction sets.
#
# On x86, GGML_NATIVE would build a module that cannot test the CPU it is loaded on. Naming each
# feature gives the same instructions, and a module that refuses to run on a CPU without them.

include(CheckCSourceCompiles)

set(GGML_NATIVE OFF)
if(WIN32 AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(ARM64|arm64|aarch64)$")
  # Upstream has no variants here. Every CPU that runs Windows 11 on Arm has these.
  set(GGML_CPU_ARM_ARCH armv8.2-a+dotprod+fp16)
elseif(LLAMABIND_PORTABLE OR MSVC OR CMAKE_CROSSCOMPILING)
  set(GGML_CPU_ALL_VARIANTS ON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(CMAKE_REQUIRED_FLAGS -march=native)
  set(CMAKE_REQUIRED_QUIET ON)
  foreach(pair SSE42:SSE4_2 AVX:AVX F16C:F16C FMA:FMA AVX2:AVX2 BMI2:BMI2 AVX_VNNI:AVXVNNI
      AVX512:AVX512BW AVX512_VBMI:AVX512VBMI AVX512_VNNI:AVX512VNNI AVX512_BF16:AVX512BF16
      AMX_TILE:AMX_TILE AMX_INT8:AMX_INT8 AMX_BF16:AMX_BF16)
    string(REPLACE ":" ";" pair ${pair})
    list(GET pair 0 feature)
    list(GET pair 1 macro)
    unset(has_feature CACHE)
    check_c_source_compiles("int main(void) { return __${macro}__ - 1; }" has_feature)
    if(has_feature)
      set(GGML_${feature} ON)
    else()
      set(GGML_${feature} OFF)
    endif()
  endforeach()
  unset(CMAKE_REQUIRED_FLAGS)
  set(LLAMABIND_TUNE -mtune=native)
else()
  set(GGML_NATIVE ON)
endif()
