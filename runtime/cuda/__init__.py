"""The back end that runs an artifact on an NVIDIA GPU."""
