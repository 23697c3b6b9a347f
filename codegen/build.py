"""From a manifest to an artifact."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from strata_compile.codegen.cache import compile_cached
from strata_compile.codegen.dense.lowering import Progress, compile_program
from strata_compile.codegen.limits import most_registers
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
from strata_compile.formats.model import align

_MOST_PARALLEL_COMPILES = 16  # each takes up to some 200 MiB


def build_artifact(
    manifest: Manifest, folder: Path, compiler: Callable[[Manifest], Artifact] | None = None
) -> Artifact:
    """Refuses the folder before it spends time on compiling."""
    require_replaceable(folder, manifest)
    artifact = (compiler or compile_artifact)(manifest)
    write_artifact(folder, artifact)
    return artifact


def compile_artifact(
    manifest: Manifest,
    tune: Callable[[ModuleSpec], ModuleSpec] | None = None,
    progress: Progress | None = None,
) -> Artifact:
    """Compiles the model's kernels for each architecture that the plan uses."""
    specs = [choose_spec(manifest.model, arch) for arch in architectures(manifest)]
    specs = [tune(spec) for spec in specs] if tune else specs
    model, graph = manifest.model, manifest.model.graph
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PARALLEL_COMPILES)) as pool:
        modules = pool.map(build_target, specs)  # first, as each takes far longer than a dense kernel
        programs = [
            compile_program(model, graph, each.arch, pool=pool, progress=progress) if graph else None
            for each in specs
        ]
        targets = (
            replace(module, program=program) for module, program in zip(modules, programs, strict=True)
        )
        return Artifact(manifest, tuple(targets))


def build_target(spec: ModuleSpec) -> Target:
    """The assembler may spill a few registers to fit one more block on a multiprocessor, and which kernels it
    does that to changes with its version. Those are compiled again with more, except a prompt's, where the
    block that would be lost is worth more."""
    launches = spec.launch_table(compiler_version())
    while True:
        source = render_module(spec)
        compiled = compile_cached(source, spec.arch)
        registers = dict(spec.registers)
        for kernel in launches.kernels:
            if (usage := compiled.usage[kernel.name]).local_bytes and not kernel.shared_bytes:
                tried = max(usage.registers, registers.get(kernel.name, 0))
                registers[kernel.name] = min(align(tried, 8) + 8, most_registers(kernel.threads))
        if registers == spec.registers:
            return Target(launches, source, compiled.cubin)
        spec = replace(spec, registers=registers)
