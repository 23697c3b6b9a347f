"""From what a user names to the dense part of a model."""

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.builtin import find_builtin
from strata_compile.formats.models.contents import entry_file, only_model
from strata_compile.formats.models.pack import pack_layout
from strata_compile.formats.models.safetensors_model import INDEX_SUFFIX
from strata_compile.formats.models.source import locate
from strata_compile.integrations.checkpoint.source import DenseCheckpoint
from strata_compile.integrations.dense_source import DenseSource
from strata_compile.integrations.gguf import open_gguf

_ADVICE = "Name the model's checkpoint with --dense, or with dense= in Python."


def open_dense(source: str) -> DenseSource:
    if find_builtin(source):
        raise InputError(
            f"{source} is a built-in description of a model, and has no dense weights.\n{_ADVICE}\n"
            "If you name the real weights with --model or model=, they may serve for both."
        )
    folder, name = locate(source)
    if pack_layout(folder, name):
        raise InputError(f"{source} is a Strata pack, whose dense weights cannot be loaded.\n{_ADVICE}")
    name = name or only_model(folder)
    if name.endswith((".safetensors", INDEX_SUFFIX)):
        return DenseCheckpoint(folder, entry_file(folder, name))
    return open_gguf(source)
