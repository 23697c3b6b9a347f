"""The CUDA sources that codegen renders."""
