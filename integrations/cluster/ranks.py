"""The processes of a cluster, on torch.distributed. Every wait for another has a deadline."""

import ctypes
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from strata_compile.formats.dtypes.kv_types import KV_TYPES
from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.plans.cluster import TRANSPORTS, Part
from strata_compile.integrations.cluster.meeting import meet

_TRANSPORT = "STRATA_CLUSTER_TRANSPORT"
_START = "STRATA_CLUSTER_START_SECONDS"
_STEP = "STRATA_CLUSTER_STEP_SECONDS"
_DEFAULT_SECONDS = {_START: 1800, _STEP: 120}
_TORCHRUN_SECONDS = 60  # to meet. It starts no rank before it has heard from all hosts, and then all at once
_FIELD_BYTES = 64
_SIZE_BYTES, _HEAD_BYTES = 8, 1016  # a message's first piece, the *frame*, has its size and its start
_NCCL_PIECE_BYTES = 16 << 20
_POLLING_S = 0.01  # after a longer wait, waking up adds little
_UNWRITTEN = 0xFFFFFFFF  # neither a frame's size nor a number


@dataclass(frozen=True)
class Terms:
    """What rank 0 decides for all."""

    context: int | None = None
    kv_type: str = KV_TYPES[0]
    in_transformers: bool = False


class Ranks:
    """Each of them calls `meet`, `agree`, `start` and at last `close`. Messages always go by gloo."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self._deadlines = {name: _deadline(name) for name in _DEFAULT_SECONDS}
        self._transport = os.environ.get(_TRANSPORT) or part.transport
        if self._transport not in TRANSPORTS:
            raise InputError(f"{_TRANSPORT} is {self._transport!r}. Set it to gloo or nccl, or unset it.")
        if self._transport == "nccl" and not dist.is_nccl_available():
            raise InputError(f"torch {torch.__version__} has no NCCL. Set {_TRANSPORT} to gloo.")
        self._wire, self._polls = torch.device("cpu"), False
        self._group: Any = None  # for values
        self._messages: Any = None
        self._frame = bytearray(_SIZE_BYTES + _HEAD_BYTES)
        self._frame_tensor = torch.frombuffer(self._frame, dtype=torch.uint8)

    def meet(self, fingerprint: str) -> None:
        """And checks that the others' artifacts belong with this one."""
        deadline = patience = self._deadlines[_START]
        if dist.is_torchelastic_launched() and not os.environ.get(_START):
            patience = timedelta(seconds=_TORCHRUN_SECONDS)
        with self._waiting_for(None, _START, patience):
            store, rank, size = (
                meet(self.part, patience),
                *(int(os.environ[n]) for n in ("RANK", "WORLD_SIZE")),
            )
            dist.init_process_group("gloo", timeout=deadline, store=store, rank=rank, world_size=size)
        try:
            check_agreement(
                self.part, self._gather(fingerprint, self.part.build, self._transport, self.part.host)
            )
        except BaseException:
            self.close()
            raise

    def agree(self, terms: Terms | None = None) -> Terms:
        """Rank 0 gives the terms, and all get them."""
        return Terms(*json.loads(self._gather(json.dumps(terms and astuple(terms)))[0][0]))

    def start(self, device: torch.device, chunk_tokens: int = 0) -> int:
        """Waits until all have loaded their weights. From then on the shorter deadline holds.

        It gives the least of the hosts' chunks.
        """
        if self._transport == "nccl":
            if device.type != "cuda":
                raise InputError(f"NCCL needs the cuda back end. Set {_TRANSPORT} to gloo.")
            os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")  # else a deadline aborts the process
            torch.cuda.set_device(device)
            self._wire = device
        self._polls = device.type == "cuda"  # on the CPU that would take a core from a rank beside this one
        least = torch.tensor(chunk_tokens)
        with self._waiting_for(None, _START):
            dist.all_reduce(least, dist.ReduceOp.MIN)
            self._group = self._messages = dist.new_group(backend="gloo", timeout=self._deadlines[_STEP])
            if self._transport != "gloo":
                self._group = dist.new_group(backend=self._transport, timeout=self._deadlines[_STEP])
        return int(least)

    def tell(self, rank: int, message: bytes) -> None:
        """Most fit the frame, which the other has been waiting for."""
        head = len(message).to_bytes(_SIZE_BYTES, "little") + message[:_HEAD_BYTES]
        self._frame[: len(head)] = head
        self._transfer(self._messages.send, self._frame_tensor, rank)
        if len(message) > _HEAD_BYTES:
            rest = torch.frombuffer(bytearray(message), dtype=torch.uint8, offset=_HEAD_BYTES)
            self._transfer(self._messages.send, rest, rank)

    def listen(self, rank: int) -> bytearray:
        self._transfer(self._messages.recv, self._frame_tensor, rank, polls=self._polls)
        size_bytes = int.from_bytes(self._frame[:_SIZE_BYTES], "little")
        message = self._frame[_SIZE_BYTES : _SIZE_BYTES + size_bytes]
        if size_bytes > _HEAD_BYTES:
            rest = bytearray(size_bytes - _HEAD_BYTES)
            self._transfer(self._messages.recv, torch.frombuffer(rest, dtype=torch.uint8), rank)
            message += rest
        return message

    def send_values(self, values: NDArray[np.uint8]) -> None:
        """To the next rank."""
        if self._transport == "gloo":
            self._transfer(self._group.send, torch.from_numpy(values), self.part.rank + 1)
            return
        for piece in torch.from_numpy(values).split(_NCCL_PIECE_BYTES):  # type: ignore[no-untyped-call]
            self.send(piece)

    def receive_values(self, values: NDArray[np.uint8]) -> None:
        """From the rank before."""
        if self._transport == "gloo":
            self._transfer(self._group.recv, torch.from_numpy(values), self.part.rank - 1, polls=self._polls)
            return
        for piece in torch.from_numpy(values).split(_NCCL_PIECE_BYTES):  # type: ignore[no-untyped-call]
            piece.copy_(self.receive(piece.shape, torch.uint8))

    def send(self, tensor: torch.Tensor) -> None:
        """To the next rank, which for the last is rank 0."""
        rank, data = (self.part.rank + 1) % len(self.part.hosts), tensor.to(self._wire).contiguous()
        with self._waiting_for(rank, _STEP):
            dist.send(data, rank, self._group)

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """From the rank before, which for rank 0 is the last."""
        rank = (self.part.rank - 1) % len(self.part.hosts)
        data = torch.empty(shape, dtype=dtype, device=self._wire)
        with self._waiting_for(rank, _STEP):
            dist.recv(data, rank, self._group)
        return data

    def close(self) -> None:
        """A thread of gloo's that outlives Python can abort the process."""
        self._group = self._messages = None
        dist.destroy_process_group()

    def _gather(self, *own: str) -> list[list[str]]:
        """Every rank's texts."""
        fields = torch.tensor([list(text.encode().ljust(_FIELD_BYTES)[:_FIELD_BYTES]) for text in own])
        gathered = [torch.empty_like(fields) for _ in self.part.hosts]
        with self._waiting_for(None, _START):
            dist.all_gather(gathered, fields)
        return [[bytes(row).decode().strip() for row in each.tolist()] for each in gathered]

    def _transfer(
        self, begin: Callable[..., Any], tensor: torch.Tensor, rank: int, *, polls: bool = False
    ) -> None:
        """As `_waiting_for`, which takes too long for what every token does.

        A receiver that `polls` stays awake until the first bytes are there, since waking can take 100 µs.
        """
        start, word, first = time.monotonic(), ctypes.c_uint32(_UNWRITTEN), tensor.data_ptr()
        if polls:
            ctypes.memmove(first, ctypes.byref(word), ctypes.sizeof(word))
        try:
            transfer = begin([tensor], rank, 0)
            while polls and word.value == _UNWRITTEN and time.monotonic() < start + _POLLING_S:
                ctypes.memmove(ctypes.byref(word), first, ctypes.sizeof(word))  # which lets other threads run
            transfer.wait()
        except RuntimeError as error:
            raise self._loss(error, start, rank, _STEP) from error

    @contextmanager
    def _waiting_for(
        self, rank: int | None, variable: str, deadline: timedelta | None = None
    ) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except (RuntimeError, ValueError) as error:  # torch has no one class for these
            raise self._loss(error, start, rank, variable, deadline) from error

    def _loss(
        self,
        error: Exception,
        start: float,
        rank: int | None,
        variable: str,
        deadline: timedelta | None = None,
    ) -> StrataError:
        whom = "the other hosts" if rank is None else f"host {self.part.hosts[rank]} (rank {rank})"
        seconds = (deadline or self._deadlines[variable]).total_seconds()
        if time.monotonic() - start >= seconds:
            return StrataError(
                f"Host {self.part.host} lost {whom}: no answer within {seconds:g} s.\n"
                f"A host hangs or is cut off. If it is only slow, raise {variable}."
            )
        cause = re.sub(r"^\[.*?\] *", "", str(error)).partition("\n")[0].partition(". ")[0].rstrip(".")
        return StrataError(
            f"Host {self.part.host} lost {whom}: {cause}.\nSee the other hosts' output for the cause."
        )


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
