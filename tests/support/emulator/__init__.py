"""Runs the rendered CUDA on the host's processor, with every access to memory checked.

A kernel is compiled with cuda.h and ptx.h in the place of CUDA. They call the *machine*, a library made of
the .cpp files here. docs/architecture.md says what it catches and what it cannot.
"""
