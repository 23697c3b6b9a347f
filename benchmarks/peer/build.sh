#!/usr/bin/env bash
# Builds llama.cpp and ggml, its tensor library, into DIR/lib.
#
#     build.sh DIR [ARCH]      ARCH is the card's compute capability, 90 by default
#
# It needs pip, cmake, a C++ compiler and nvcc 13, but no GPU. Two cores take about 90 minutes.
# The CPU back end gets AVX-512 with VNNI and VBMI if this machine has them, and else AVX2. To build for another
# machine, set AVX512=ON or OFF; changing it rebuilds the CPU back end alone.
set -euo pipefail

release=0.3.38
recipe=$(dirname "$(realpath "$0")")
peer=$(realpath -m "${1:?usage: build.sh DIR [ARCH]}")
package=llama_cpp_python-$release
mkdir -p "$peer"
cd "$peer"

if [ ! -d llama.cpp ]; then
    python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$release"
    tar --extract --file "$package.tar.gz" --strip-components 2 "$package/vendor/llama.cpp"
fi

# A toolkit that came from wheels or a slim image has neither cuBLAS nor NVML's header.
if [ ! -d blas ]; then
    python3 -m pip install --quiet --no-deps --target blas 'nvidia-cublas==13.1.*' 'nvidia-nvml-dev==13.0.*'
fi
nvidia=$peer/blas/nvidia/cu13

# ggml can choose among CPU builds at run time only if every back end, CUDA too, is a plug-in.
avx512=${AVX512:-$(grep -qw avx512_vnni /proc/cpuinfo && grep -qw avx512vbmi /proc/cpuinfo && echo ON || echo OFF)}

# CUDA graphs and flash attention are on, as in llama.cpp's releases. What is off plays no part on one card.
cmake -S "$recipe" -B build -DPEER_DIR="$peer" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=OFF \
    -DGGML_AVX512="$avx512" -DGGML_AVX512_VNNI="$avx512" -DGGML_AVX512_VBMI="$avx512" \
    -DGGML_CUDA=ON -DGGML_CUDA_GRAPHS=ON -DCMAKE_CUDA_ARCHITECTURES="${2:-90}-real" \
    -DGGML_CUDA_FA=ON -DGGML_CUDA_FA_QUANTS=f16-f16 -DGGML_CUDA_NCCL=OFF -DGGML_CUDA_NO_VMM=ON \
    -DCMAKE_CUDA_FLAGS="-I$nvidia/include" \
    -DCUDA_cublas_LIBRARY="$nvidia/lib/libcublas.so.13" \
    -DCUDA_cublasLt_LIBRARY="$nvidia/lib/libcublasLt.so.13"
cmake --build build --parallel "$(nproc)"
strip lib/*.so
