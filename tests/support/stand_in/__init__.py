"""A strict stand-in for the CUDA driver, with several devices, so that the cuda back end runs without a GPU.

It shows that the runtime keeps CUDA's rules and orders its work. support.emulator runs the kernels.
"""
