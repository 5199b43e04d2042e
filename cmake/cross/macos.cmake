# macOS on Apple silicon, with zig's compiler. ZIG_TOOLS is a folder of scripts that call it.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER "$ENV{ZIG_TOOLS}/cc")
set(CMAKE_CXX_COMPILER "$ENV{ZIG_TOOLS}/c++")
set(CMAKE_AR "$ENV{ZIG_TOOLS}/ar" CACHE FILEPATH "")
set(CMAKE_RANLIB "$ENV{ZIG_TOOLS}/ranlib" CACHE FILEPATH "")
set(CMAKE_INSTALL_NAME_TOOL true CACHE FILEPATH "")  # nothing is installed
set(GGML_ACCELERATE OFF CACHE BOOL "")  # zig has none of Apple's frameworks
