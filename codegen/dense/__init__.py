"""From a graph to a program: a kernel for each step, specialised to its shapes and types."""
