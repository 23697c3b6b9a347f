# Both are built as subprojects: their own projects expect files that the source package leaves out.
cmake_minimum_required(VERSION 3.24)
project(peer LANGUAGES C CXX)
set(BUILD_SHARED_LIBS ON)
set(CMAKE_BUILD_RPATH "$ORIGIN")  # so that lib/ can be copied to another machine
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PEER_DIR}/lib")
add_subdirectory("${PEER_DIR}/llama.cpp/ggml" ggml)
target_sources(ggml-cuda PRIVATE "${PEER_DIR}/trimmed.c")  # which build.sh writes
add_subdirectory("${PEER_DIR}/llama.cpp" llama)
set_target_properties(llama PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PEER_DIR}/lib")

add_library(driver driver.cpp)
target_link_libraries(driver PRIVATE llama)
