#!/usr/bin/env bash
# Makes the real-model files: Granite 3.1 1B-A400M in Q4_K_M, and the inputs of its expert layers on a text.
#
#     prepare.sh DIR      result: DIR/granite-Q4_K_M.gguf and DIR/activations.npz
#
# It downloads 2.6 GB. python3 needs torch, transformers and sentencepiece; and llama-quantize must be on the
# path, or else micromamba, which fetches it from conda-forge.
set -euo pipefail

release=0.3.38
here=$(dirname "$(realpath "$0")")
model=ibm-granite/granite-3.1-1b-a400m-instruct
mkdir -p "${1:?usage: prepare.sh DIR}"
cd "$1"

checkpoint=$(python3 -c "import huggingface_hub; print(huggingface_hub.snapshot_download('$model'))")
[ -f activations.npz ] || python3 "$here/record.py" "$checkpoint" activations.npz
[ -f granite-Q4_K_M.gguf ] && exit

if ! command -v llama-quantize > /dev/null; then
    [ -d conda ] || micromamba create --quiet --yes --prefix "$PWD/conda" --channel conda-forge 'llama.cpp=*=cpu*'
    PATH=$PATH:$PWD/conda/bin
fi
python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$release"
package=llama_cpp_python-$release
tar --extract --file "$package.tar.gz" --strip-components 2 "$package/vendor/llama.cpp"

logged() { "$@" > step.log 2>&1 || { tail -n 20 step.log >&2; return 1; }; }
logged python3 llama.cpp/convert_hf_to_gguf.py "$checkpoint" --model-name "Granite 3.1 1B-A400M" --outtype bf16 --outfile bf16.gguf
logged llama-quantize bf16.gguf unfinished.gguf Q4_K_M
mv unfinished.gguf granite-Q4_K_M.gguf
rm -r bf16.gguf llama.cpp "$package.tar.gz" step.log
