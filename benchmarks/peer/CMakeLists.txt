# ggml's own project expects files that the source package leaves out, so it is built as a subproject.
cmake_minimum_required(VERSION 3.24)
project(peer LANGUAGES C CXX)
set(BUILD_SHARED_LIBS ON)
set(CMAKE_BUILD_RPATH "$ORIGIN")  # so that lib/ can be copied to another machine
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PEER_DIR}/lib")
add_subdirectory("${PEER_DIR}/ggml" ggml)
