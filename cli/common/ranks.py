"""What a process that torchrun has started is to run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from strata_compile.cli.common.output import note
from strata_compile.cli.common.whole_model import quiet_libraries
from strata_compile.formats.cluster import Part
from strata_compile.formats.cluster_folder import host_artifacts
from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest import Manifest

if TYPE_CHECKING:
    from strata_compile.engine.decoder import Decoder


def own_artifact(folder: Path) -> Path:
    """In a cluster's folder that of this process's rank, and otherwise `folder` itself."""
    parts = host_artifacts(folder)
    for path, part in parts.items():
        _check_world(part)
        if len(parts) == 1 or str(part.rank) == os.environ.get("RANK", "0"):
            return path
    if parts:
        raise InputError(f"{folder} has no artifact for rank {os.environ.get('RANK', '0')}. Copy it there.")
    return folder


def shared_part(plan: Manifest) -> Part | None:
    """None where one host has all the layers."""
    if plan.part is None:
        return None
    _check_world(plan.part)
    return plan.part if len(plan.part.hosts) > 1 else None


def meeting(part: Part) -> str:
    """What a rank does first. It may take long, and the cause may lie on another host."""
    others = ", ".join(host for host in part.hosts if host != part.host)
    return f"Waiting for {others} to start, and then loading the model"


@contextmanager
def lead(artifact: Path, backend: str | None, model: str | None, dense: str | None) -> Iterator["Decoder"]:
    """Rank 0's view of the whole model. A cluster runs in transformers, whatever its family."""
    from strata_compile.integrations.cluster.step import joined
    from strata_compile.integrations.generation.decoder import TransformersDecoder

    note("The dense part runs in transformers, which is slower, since the plan is for a cluster.")
    with joined(artifact, backend=backend, model=model, dense=dense) as stepper:
        yield TransformersDecoder(stepper.lm, stepper)


def follow(artifact: Path, backend: str | None, model: str | None, dense: str | None) -> None:
    """Runs a later host's layers for as long as rank 0 sends tokens."""
    with quiet_libraries():
        from strata_compile.integrations.cluster.step import joined

        with joined(artifact, backend=backend, model=model, dense=dense) as stepper:
            stepper.follow()


def _check_world(part: Part) -> None:
    size, hosts = os.environ.get("WORLD_SIZE"), len(part.hosts)
    if (size or "1") != str(hosts):
        found = f"the world size is {size}" if size else "this process runs alone"
        raise InputError(
            f"The plan needs a process on each of its hosts ({', '.join(part.hosts)}), but {found}.\n"
            f"Start each with: torchrun --nnodes {hosts} --nproc-per-node 1 --node-rank RANK "
            "--master-addr ADDRESS --no-python strata-compile generate ..."
        )
