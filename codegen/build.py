"""From a manifest to an artifact."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from strata_compile.codegen.cache import compile_cached
from strata_compile.codegen.nvrtc import compiler_version
from strata_compile.codegen.render import render_module
from strata_compile.codegen.spec import ModuleSpec, choose_spec
from strata_compile.formats.artifact import (
    Artifact,
    Target,
    architectures,
    require_replaceable,
    write_artifact,
)
from strata_compile.formats.manifest import Manifest

_PARALLEL_COMPILES = 2  # each takes some 200 MiB


def build_artifact(manifest: Manifest, folder: Path) -> Artifact:
    """Compiles the model's kernels for each architecture in the machine, and writes the artifact."""
    require_replaceable(folder)
    specs = [choose_spec(manifest.model, arch) for arch in architectures(manifest)]
    with ThreadPoolExecutor(_PARALLEL_COMPILES) as pool:
        artifact = Artifact(manifest, tuple(pool.map(build_target, specs)))
    write_artifact(folder, artifact)
    return artifact


def build_target(spec: ModuleSpec) -> Target:
    source = render_module(spec)
    return Target(spec.launch_table(compiler_version()), source, compile_cached(source, spec.arch).cubin)
