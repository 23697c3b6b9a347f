"""Keeps compiled cubins, under a key made of everything that decides their bytes."""

import hashlib
import io
import warnings
import zipfile
import zlib

from strata_compile.codegen.nvrtc import Compiled, compile_source, compiler_flags, compiler_version
from strata_compile.formats.errors import StrataError
from strata_compile.formats.files import cache_folder, write_file


def compile_cached(source: str, arch: str) -> Compiled:
    """An entry is one zip file, so it appears by one rename and its own checksums show any damage."""
    key = hashlib.sha256(repr((compiler_version(), compiler_flags(arch), source)).encode()).hexdigest()
    entry = cache_folder() / f"{arch}-{key}.zip"
    try:
        with zipfile.ZipFile(entry) as archive:
            return Compiled(archive.read("kernels.cubin"), archive.read("kernels.log").decode())
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        pass  # absent or damaged: a miss

    compiled = compile_source(source, arch)
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("kernels.cu", source)
        archive.writestr("kernels.cubin", compiled.cubin)
        archive.writestr("kernels.log", compiled.log)
    try:
        write_file(entry, data.getvalue())
    except StrataError as error:
        warnings.warn(f"{error} The kernels were not cached; set STRATA_CACHE_DIR.", stacklevel=2)
    return compiled
