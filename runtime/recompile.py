"""Kernels for an artifact that lacks them: one from another release, or one that runs another graph.

They are compiled into the cache, once. This is the only place where the runtime turns to the compiler, and it
runs without one as long as nothing is lacking.
"""

import hashlib
import shlex
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from strata_compile.formats.artifact import Artifact, Target, architectures, read_targets, target_files
from strata_compile.formats.disk.files import cache_folder
from strata_compile.formats.disk.folders import replace_folder
from strata_compile.formats.errors import StrataError
from strata_compile.formats.graph.operators import Attend, ModelGraph
from strata_compile.formats.kernels.abi import kernel_abi
from strata_compile.formats.manifest import Manifest


def runnable(artifact: Artifact, backend: str, graph: ModelGraph | None = None) -> Artifact:
    """With cubins of this release's ABI and, given a graph, with its program. The CPU needs neither.

    It keeps the artifact's date, under which the digests of its weights are filed.
    """
    plan = artifact.manifest
    same_graph = graph is None or graph == plan.model.graph
    if not same_graph:
        plan = replace(plan, model=replace(plan.model, graph=graph, no_graph_reason=None))
        for each in graph.operators if graph else ():
            if isinstance(each, Attend) and each.kv_type != plan.settings.kv_type:
                plan = replace(plan, settings=replace(plan.settings, kv_type=each.kv_type))
    complete = all(target.program or graph is None for target in artifact.targets)
    if backend == "cpu" or (artifact.targets and same_graph and complete):
        return replace(artifact, manifest=plan)
    targets = _cached_targets(plan, artifact)
    if artifact.targets:  # its own kernels for the experts may be tuned
        programs = {target.launches.arch: target.program for target in targets}
        targets = tuple(replace(own, program=programs[own.launches.arch]) for own in artifact.targets)
    return replace(artifact, manifest=plan, targets=targets)


def _cached_targets(plan: Manifest, artifact: Artifact) -> tuple[Target, ...]:
    key = hashlib.sha256(repr((kernel_abi(), architectures(plan), plan.model)).encode()).hexdigest()
    entry = cache_folder() / "recompiled" / key
    with suppress(StrataError):  # absent or damaged, it is a miss
        return read_targets(entry, plan)
    compile_artifact = _compiler(artifact)
    if not artifact.targets:
        warnings.warn(
            f"{_name(artifact)} has the kernels of another release, so new ones are compiled into the cache. "
            "If it was built with --tune, build it again.",
            stacklevel=2,
        )
    targets = compile_artifact(plan).targets
    try:
        replace_folder(entry, target_files(targets))
    except StrataError as error:
        warnings.warn(f"{error} The kernels were not cached; set STRATA_CACHE_DIR.", stacklevel=2)
    return targets


def _compiler(artifact: Artifact) -> Callable[[Manifest], Artifact]:
    try:
        from strata_compile.codegen.build import compile_artifact
        from strata_compile.codegen.nvrtc import compiler_version

        compiler_version()
    except (ImportError, StrataError) as error:
        raise StrataError(_without_compiler(artifact)) from error
    return compile_artifact


def _without_compiler(artifact: Artifact) -> str:
    if artifact.targets:
        return (
            f"{_name(artifact)} has no kernels for this dense part, and the compiler is not installed here.\n"
            "Install strata-compile with all its dependencies."
        )
    folder = shlex.quote(str(artifact.folder or "DIR"))
    return (
        f"{_name(artifact)} has the kernels of another release, and the compiler is not installed here.\n"
        f"Where all of strata-compile is installed, run: strata-compile build {folder} -o {folder}"
    )


def _name(artifact: Artifact) -> str:
    return str(artifact.folder or "The artifact")
