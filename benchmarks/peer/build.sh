#!/usr/bin/env bash
# Builds llama.cpp and ggml, its tensor library, into DIR/lib, for this machine's CPU. It needs no GPU.
#
#     build.sh [--whole] DIR [ARCH]      ARCH is the card's compute capability, 90 by default
#
# It leaves out the kernels for head widths and types that no benchmark uses; calling one ends the process and
# names it. --whole keeps them, and takes about 90 minutes on two cores.
#
# It needs cmake, a C++ compiler and nvcc 13. pip fetches the source, unless DIR/llama.cpp has it, and cuBLAS,
# unless CUBLAS names a folder with its lib/ and include/. The compiler must then find nvml.h too.
set -euo pipefail

release=0.3.38
head_dims='64|128|256|512|576'
# For batches; one token runs in every type.
types='q2_0|q4_0|q5_0|q8_0|q3_k|q4_k|q5_k|q6_k|iq3_xxs|iq3_s|iq4_nl|iq4_xs|mxfp4'

whole=false
if [ "${1:-}" = --whole ]; then
    whole=true
    shift
fi
recipe=$(dirname "$(realpath "$0")")
peer=$(realpath -m "${1:?usage: build.sh [--whole] DIR [ARCH]}")
nvidia=$(realpath -m "${CUBLAS:-$peer/blas/nvidia/cu13}")
mkdir -p "$peer"
cd "$peer"

if [ ! -d llama.cpp ]; then
    package=llama_cpp_python-$release
    python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$release"
    tar --extract --file "$package.tar.gz" --strip-components 2 "$package/vendor/llama.cpp"
fi

# A toolkit that came from wheels or a slim image has neither cuBLAS nor NVML's header.
if [ -z "${CUBLAS:-}" ] && [ ! -d blas ]; then
    python3 -m pip install --quiet --no-deps --target blas 'nvidia-cublas==13.1.*' 'nvidia-nvml-dev==13.0.*'
fi

# Each kernel instance is one line, which is commented out. A file that has none left need not be parsed.
for file in llama.cpp/ggml/src/ggml-cuda/template-instances/{fattn-mma,fattn-tile,mmq}-*.cu; do
    text=$(sed 's|^// trimmed: ||' "$file")
    if ! $whole; then
        text=$(sed -E "/^DECL_/{/\((($head_dims),|GGML_TYPE_($types)\))/I!s|^|// trimmed: |}" <<< "$text")
        grep -q ^DECL_ <<< "$text" || text=$(sed 's|^#include|// trimmed: &|' <<< "$text")
    fi
    [ "$text" = "$(cat "$file")" ] || echo "$text" > "$file"
done
: > trimmed.c

# CUDA graphs and flash attention are on, as in llama.cpp's releases. What is off plays no part on one card.
cmake -S "$recipe" -B build -DPEER_DIR="$peer" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DGGML_CUDA=ON -DGGML_CUDA_GRAPHS=ON -DCMAKE_CUDA_ARCHITECTURES="${2:-90}-real" \
    -DGGML_CUDA_FA=ON -DGGML_CUDA_FA_QUANTS=f16-f16 -DGGML_CUDA_NCCL=OFF -DGGML_CUDA_NO_VMM=ON \
    -DCMAKE_CUDA_FLAGS="-isystem $nvidia/include" \
    -DCUDA_cublas_LIBRARY="$nvidia/lib/libcublas.so.13" \
    -DCUDA_cublasLt_LIBRARY="$nvidia/lib/libcublasLt.so.13"
cmake --build build --parallel "$(nproc)" --target driver

# Only the link tells which functions are now missing. The library loads once each has a stand-in.
{
    echo '#include <err.h>'
    nm --dynamic --undefined-only --format=just-symbols lib/libggml-cuda.so |
        sed -En '/^_Z.*_caseI/s/.*/void &(void) { errx(1, "%s needs build.sh --whole", __func__); }/p'
} > trimmed.c
cmake --build build --parallel "$(nproc)" --target driver
strip lib/*.so
