"""A strict stand-in for the CUDA driver, with several devices, so that the cuda back end runs without a GPU.

It shows that the runtime's Python keeps CUDA's rules and orders its work. It says nothing about the kernels.
"""
