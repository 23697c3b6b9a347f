"""From a manifest to kernel specs, CUDA source, cubins and an artifact. Needs no GPU."""
