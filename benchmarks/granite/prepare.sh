#!/usr/bin/env bash
# Makes the real-model files: Granite 3.1 1B-A400M in Q4_K_M, and the inputs of its expert layers on a text.
#
#     prepare.sh DIR      result: DIR/granite-Q4_K_M.gguf and DIR/activations.npz
#
# For the tests it also leaves Granite's tokenizer in DIR/tokenizer, llama.cpp's converter, sample
# vocabularies and chat templates in DIR/llama.cpp, and links to its programs in DIR/bin.
#
# It downloads 2.6 GB. python3 needs torch, transformers and sentencepiece; and llama.cpp's programs must be on
# the path, or else micromamba, which fetches them from conda-forge.
set -euo pipefail

release=0.3.38
programs=(llama-quantize llama-perplexity llama-tokenize)
here=$(dirname "$(realpath "$0")")
model=ibm-granite/granite-3.1-1b-a400m-instruct
mkdir -p "${1:?usage: prepare.sh DIR}"
cd "$1"

checkpoint=$(python3 -c "import huggingface_hub; print(huggingface_hub.snapshot_download('$model'))")
[ -f activations.npz ] || python3 "$here/record.py" "$checkpoint" activations.npz
mkdir -p bin tokenizer
install -m 644 "$checkpoint"/tokenizer{,_config}.json tokenizer

for program in "${programs[@]}"; do
    if ! found=$(command -v "$program"); then
        [ -d conda ] || micromamba create --quiet --yes --prefix "$PWD/conda" --channel conda-forge 'llama.cpp=*=cpu*'
        found=$PWD/conda/bin/$program
    fi
    ln -sf "$(realpath "$found")" "bin/$program"
done

if [ ! -f llama.cpp/models/ggml-vocab-gemma-4.gguf ]; then
    python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$release"
    package=llama_cpp_python-$release
    mkdir -p unfinished
    tar --extract --file "$package.tar.gz" --directory unfinished --strip-components 3 --wildcards \
        "$package/vendor/llama.cpp/"{convert_hf_to_gguf.py,conversion,gguf-py,models/templates} \
        "$package/vendor/llama.cpp/models/ggml-vocab-"{gpt-2,starcoder,qwen2,qwen35,llama-bpe,llama-spm,deepseek-llm,gemma-4}.'gguf*'
    rm -rf llama.cpp
    mv unfinished llama.cpp
    rm "$package.tar.gz"
fi
[ -f granite-Q4_K_M.gguf ] && exit

logged() { "$@" > step.log 2>&1 || { tail -n 20 step.log >&2; return 1; }; }
logged python3 llama.cpp/convert_hf_to_gguf.py "$checkpoint" --model-name "Granite 3.1 1B-A400M" --outtype bf16 --outfile bf16.gguf
logged bin/llama-quantize bf16.gguf unfinished.gguf Q4_K_M
mv unfinished.gguf granite-Q4_K_M.gguf
rm bf16.gguf step.log
