"""The processes of a cluster, on torch.distributed. Every wait for another has a deadline."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from strata_compile.formats.cluster import Part
from strata_compile.formats.errors import InputError, StrataError

_TRANSPORT = "STRATA_CLUSTER_TRANSPORT"
_START = "STRATA_CLUSTER_START_SECONDS"
_STEP = "STRATA_CLUSTER_STEP_SECONDS"
_DEFAULT_SECONDS = {_START: 1800, _STEP: 120}
_FIELD_BYTES = 64


class Ranks:
    """Meets the other ranks, and checks that their artifacts belong with this one."""

    def __init__(self, part: Part, fingerprint: str) -> None:
        self.part = part
        self._deadlines = {name: _deadline(name) for name in _DEFAULT_SECONDS}
        self._transport = os.environ.get(_TRANSPORT) or "gloo"
        if self._transport not in ("gloo", "nccl"):
            raise InputError(f"{_TRANSPORT} is {self._transport!r}. Set it to gloo or nccl, or unset it.")
        if self._transport == "nccl" and not dist.is_nccl_available():
            raise InputError(f"torch {torch.__version__} has no NCCL. Unset {_TRANSPORT}.")
        self._wire = torch.device("cpu")
        self._group: Any = None
        with self._waiting_for("the other hosts", _START):
            dist.init_process_group("gloo", timeout=self._deadlines[_START])
        try:
            check_agreement(part, self._gather(fingerprint, part.build, self._transport, part.host))
        except BaseException:
            self.close()  # a thread of gloo's that outlives Python can abort the process
            raise

    def start(self, device: torch.device, chunk_tokens: int) -> int:
        """Waits until all have loaded their weights. From then on the shorter deadline holds.

        It gives the least of the hosts' chunks, since each has room only for its own.
        """
        if self._transport == "nccl":
            if device.type != "cuda":
                raise InputError(f"NCCL needs the cuda back end. Unset {_TRANSPORT}.")
            os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")  # else a deadline aborts the process
            torch.cuda.set_device(device)
            self._wire = device
        least = torch.tensor(chunk_tokens)
        with self._waiting_for("the other hosts", _START):
            dist.all_reduce(least, dist.ReduceOp.MIN)
            self._group = dist.new_group(backend=self._transport, timeout=self._deadlines[_STEP])
        return int(least)

    def send(self, tensor: torch.Tensor) -> None:
        """To the next rank, which for the last is rank 0."""
        rank, data = (self.part.rank + 1) % len(self.part.hosts), tensor.to(self._wire).contiguous()
        with self._waiting_for(self._name(rank), _STEP):
            dist.send(data, rank, self._group)

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """From the rank before, which for rank 0 is the last."""
        rank = (self.part.rank - 1) % len(self.part.hosts)
        data = torch.empty(shape, dtype=dtype, device=self._wire)
        with self._waiting_for(self._name(rank), _STEP):
            dist.recv(data, rank, self._group)
        return data

    def close(self) -> None:
        dist.destroy_process_group()

    def _gather(self, *own: str) -> list[list[str]]:
        """Every rank's texts."""
        fields = torch.tensor([list(text.encode().ljust(_FIELD_BYTES)[:_FIELD_BYTES]) for text in own])
        gathered = [torch.empty_like(fields) for _ in self.part.hosts]
        with self._waiting_for("the other hosts", _START):
            dist.all_gather(gathered, fields)
        return [[bytes(row).decode().strip() for row in each.tolist()] for each in gathered]

    def _name(self, rank: int) -> str:
        return f"host {self.part.hosts[rank]} (rank {rank})"

    @contextmanager
    def _waiting_for(self, whom: str, variable: str) -> Iterator[None]:
        start, seconds = time.monotonic(), self._deadlines[variable].total_seconds()
        try:
            yield
        except (RuntimeError, ValueError) as error:  # torch has no one class for these
            if time.monotonic() - start >= seconds:
                raise StrataError(
                    f"Host {self.part.host} lost {whom}: no answer within {seconds:g} s.\n"
                    f"A host hangs or is cut off. If it is only slow, raise {variable}."
                ) from error
            cause = re.sub(r"^\[.*?\] *", "", str(error)).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise StrataError(
                f"Host {self.part.host} lost {whom}: {cause}.\nSee the other hosts' output for the cause."
            ) from error


def check_agreement(part: Part, ranks: list[list[str]]) -> None:
    """Every rank sees the same, and so gives the same error."""
    fingerprints, builds, transports, hosts = zip(*ranks, strict=True)
    copy_again = "Copy the artifacts of one `build --cluster` to the hosts."
    for values, fault, advice in (
        (fingerprints, "artifacts are for different models", copy_again),
        (builds, "artifacts are from different builds", copy_again),
        (transports, "transports differ", f"Set {_TRANSPORT} alike on all."),
    ):
        if len(set(values)) > 1:
            listed = ", ".join(f"rank {rank} has {value}" for rank, value in enumerate(values))
            raise InputError(f"The ranks' {fault}: {listed}.\n{advice}")
    if hosts != part.hosts:
        raise InputError(
            f"The ranks have the artifacts of {', '.join(hosts)}, and the plan's order is "
            f"{', '.join(part.hosts)}.\nGive each host its own artifact, and its place as --node-rank."
        )


def _deadline(variable: str) -> timedelta:
    text = os.environ.get(variable) or str(_DEFAULT_SECONDS[variable])
    seconds = float(text) if re.fullmatch(r"[0-9]{1,7}(\.[0-9]+)?", text) else math.nan
    if not seconds >= 1:
        raise InputError(f"{variable} is {text!r}. Set it to a number of seconds from 1 up, or unset it.")
    return timedelta(seconds=seconds)
