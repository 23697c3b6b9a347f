"""A safetensors checkpoint as the source of a model's dense part."""
