# ruff: noqa: N802
"""The driver's functions. Each gives its values without the status, or raises."""

import mmap
import threading
import uuid
from itertools import permutations
from types import SimpleNamespace

from cuda.bindings import driver as cu

from support.stand_in.errors import StatusError, require
from support.stand_in.launches import Launch
from support.stand_in.memory import Access, Allocation, Memory, raw_bytes
from support.stand_in.modules import Module
from support.stand_in.streams import Capture, Event, Graph, GraphExec, Stream
from support.stand_in.work import Work

_PORTABLE, _DEVICE_MAP, _READ_ONLY = 1, 2, 8
# What a block may ask for, from the CUDA programming guide's table of compute capabilities.
_MOST_SHARED_KIB = {61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}


class _Contexts(threading.local):
    def __init__(self):
        self.stack = []


class Driver:
    def __init__(self, devices, *, peer_access=(), version=99_000, seed=0):
        """`peer_access` is pairs of ordinals, or True for all."""
        self.devices, self.version = list(devices), version
        for ordinal, device in enumerate(self.devices):
            device.uuid = device.uuid or f"GPU-{uuid.UUID(int=ordinal)}"
        pairs = permutations(range(len(self.devices)), 2) if peer_access is True else peer_access or ()
        self._peer_access = {(self.devices[ours], self.devices[theirs]) for ours, theirs in pairs}
        self.memory, self.work = Memory(), Work(seed)
        self.allocations = 0  # so far, of memory and of all else that takes some
        self.failing_allocation = None  # its number, from 0
        self.registrations, self.failing_registration = 0, None  # likewise
        self.pinnable_bytes = self.largest_registration_bytes = float("inf")
        self.sources = {}  # by cubin
        self.misuses = []
        self.edit_source = lambda source: source
        self.before_kernel = lambda _launch: None
        self.before_call = lambda _name: None
        self.lock = threading.RLock()  # the real one may be called from any thread
        self._contexts, self._handles, self._captures = _Contexts(), {}, []
        self._default_streams = {device: Stream(device, self.work) for device in self.devices}

    def break_link(self, sender, receiver, fault, means=("kernel", "memcpy")):
        """What one device writes to another, or to HOST, is "corrupt", or made to "stall" for ever."""
        ends = self.devices[sender], None if receiver is None else self.devices[receiver]
        self.memory.link_faults |= {(*ends, each): fault for each in means}

    def leaks(self):
        return [
            *map(str, [*self.memory.live(), *self._handles.values()]),
            *(f"the context of {device.name}" for device in self.devices if device.retained),
            *(f"{device.name} is still current" for device in self._contexts.stack),
        ]

    # Devices and contexts

    def cuInit(self, _flags):
        if not self.devices:
            raise StatusError("NO_DEVICE")

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return len(self.devices)

    def cuDeviceGet(self, ordinal):
        return self.devices[ordinal]

    def cuDeviceGetName(self, length, device):
        return device.name.encode().ljust(length, b"\0")

    def cuDeviceGetUuid(self, device):
        return SimpleNamespace(bytes=uuid.UUID(device.uuid.removeprefix("GPU-")).bytes)

    def cuDeviceTotalMem(self, device):
        return device.memory_bytes

    def cuDeviceGetAttribute(self, attribute, device):
        major, minor = divmod(int(device.arch.removeprefix("sm_")), 10)
        known = {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MULTIPROCESSOR_COUNT": device.multiprocessors,
            "KERNEL_EXEC_TIMEOUT": int(device.watchdog),
            "TCC_DRIVER": 0,
            "READ_ONLY_HOST_REGISTER_SUPPORTED": int(device.registers_files),
            "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": int(device.registers_files),
        }
        return known[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceCanAccessPeer(self, ours, theirs):
        return int((ours, theirs) in self._peer_access)

    def cuDevicePrimaryCtxRetain(self, device):
        if not device.retained:
            self._allocating()
        device.retained += 1
        return device

    def cuDevicePrimaryCtxRelease(self, device):
        require(device.retained, f"the context of {device.name} is released too often")
        device.retained -= 1
        if not device.retained:
            device.enabled_peers.clear()
            for other in self.devices:
                other.enabled_peers.discard(device)

    def cuCtxPushCurrent(self, device):
        require(device.retained, f"the context of {device.name} is used after its release")
        self._contexts.stack.append(device)

    def cuCtxPopCurrent(self):
        require(self._contexts.stack, "no context is current")
        return self._contexts.stack.pop()

    def cuCtxEnablePeerAccess(self, peer, _flags):
        if (self._current, peer) not in self._peer_access:
            raise StatusError("PEER_ACCESS_UNSUPPORTED")
        if peer in self._current.enabled_peers:
            raise StatusError("PEER_ACCESS_ALREADY_ENABLED")
        self._current.enabled_peers.add(peer)

    def cuCtxSynchronize(self):
        self._wait([task for task in self.work.pending if task.device is self._current])
        self.work.note_idle(self._current)

    # Memory. Freeing waits for its own context, and for no other.

    def cuMemGetInfo(self):
        return self.memory.free_bytes(self._current), self._current.memory_bytes

    def cuMemAlloc(self, size):
        self._allocating()
        if size > min(self.memory.free_bytes(self._current), self._current.largest_allocation_bytes or size):
            raise StatusError("OUT_OF_MEMORY")
        return self.memory.allocate(self._current, size)

    def cuMemFree(self, address):
        self.cuCtxSynchronize()
        self.memory.free(self._current, address, on_host=False)

    def cuMemHostAlloc(self, size, flags):
        self._allocating()
        self._pinning(size, flags)
        return self.memory.allocate(self._current, size, on_host=True, portable=bool(flags & _PORTABLE))

    def cuMemFreeHost(self, address):
        self.cuCtxSynchronize()
        self.memory.free(self._current, address, on_host=True)

    def cuMemHostRegister(self, address, size, flags):
        require(not self._captures, "memory is registered during a capture")
        require(flags & _READ_ONLY, "the stand-in registers only files, which are read-only")
        require(size > 0 and not (address | size) % mmap.PAGESIZE, "part of a page is registered")
        require(all(device.registers_files for device in self.devices), "a card cannot use a registered file")
        self.registrations += 1
        if self.registrations - 1 == self.failing_registration or size > self.largest_registration_bytes:
            raise StatusError("INVALID_VALUE")
        self._pinning(size, flags)
        self.memory.add(Allocation(address, size, self._current, True, bool(flags & _PORTABLE), None))

    def cuMemHostUnregister(self, address):
        self.memory.free(self._current, address, on_host=True, registered=True)

    # Copies

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        stream, access = self._stream(stream), Access(self.memory, self._current, "memcpy")
        self._require_on(self._current, target, size)
        if self._is_pinned(source, stream):
            stream.put(lambda: access.write(target, access.read(source, size)))
        else:
            staged = raw_bytes(source, size).copy()
            stream.put(lambda: access.write(target, staged))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        stream, access = self._stream(stream), Access(self.memory, self._current, "memcpy")
        self._require_on(self._current, source, size)
        if self._is_pinned(target, stream):
            stream.put(lambda: access.write(target, access.read(source, size)))
        else:
            stream.put(lambda: raw_bytes(target, size).__setitem__(..., access.read(source, size)))
            self._wait(stream.tail)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        stream, access = self._stream(stream), Access(self.memory, self._current, "memcpy")
        self._require_on(self._current, target, size)
        self._require_on(self._current, source, size)
        require(abs(target - source) >= size, "a copy overlaps itself")
        stream.put(lambda: access.write(target, access.read(source, size)))

    def cuMemcpyPeerAsync(self, target, receiver, source, sender, size, stream):
        """It needs no peer access: without it, the driver goes through the host."""
        stream, access = self._stream(stream), Access(self.memory, sender, "memcpy", frozenset([receiver]))
        if stream.capture:
            stream.capture.lose("STREAM_CAPTURE_UNSUPPORTED")
        self._require_on(receiver, target, size)
        self._require_on(sender, source, size)
        stream.put(lambda: access.write(target, access.read(source, size)))

    # Kernels

    def cuModuleLoadData(self, cubin):
        self._allocating()
        return self._keep(Module(self._current, cubin, self.edit_source(self.sources[cubin])))

    def cuModuleUnload(self, module):
        self._destroy(module, Module)

    def cuModuleGetFunction(self, module, name):
        require(not self._captures, "a kernel is loaded during a capture")
        return self._own(module, Module).function(name.decode())

    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"), f"the stand-in has no {attribute}")
        if value > _MOST_SHARED_KIB[int(self._own(function.module, Module).device.arch[3:])] << 10:
            raise StatusError("INVALID_VALUE")
        function.allowed_shared_bytes = value

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        most_bytes = _MOST_SHARED_KIB[int(self._own(function.module, Module).device.arch[3:])] << 10
        if shared_bytes > function.allowed_shared_bytes:
            return 0
        return min(1024 // threads, most_bytes // max(shared_bytes, 1))

    def cuLaunchKernelEx(self, config, function, parameters, _extra):
        stream, device = self._stream(config.hStream), self._own(function.module, Module).device
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        name, threads, shared = function.name, config.blockDimX, config.sharedMemBytes
        require(min(grid) > 0 and max(grid[1:]) < 65536, f"{name} is launched on a grid of {grid}")
        require(shared <= function.allowed_shared_bytes, f"{name} was not allowed its shared memory")
        require(not config.numAttrs or int(device.arch[3:]) >= 90, f"{device.arch} has no dependent launch")
        kernel = function.kernel
        require(0 < threads <= kernel.most_threads, f"{name} is launched with {threads} threads")
        access = Access(self.memory, device, "kernel", frozenset(device.enabled_peers))
        launch = Launch(kernel, config, parameters, access)

        def run():
            self._alive(function.module, Module)
            self.before_kernel(launch)
            launch.run(self.work)

        stream.put(run)

    # Streams, events and graphs

    def cuStreamCreateWithPriority(self, flags, _priority):
        require(flags == cu.CUstream_flags.CU_STREAM_NON_BLOCKING, "the stand-in has no blocking streams")
        self._allocating()
        return self._keep(Stream(self._current, self.work))

    def cuStreamDestroy(self, stream):
        self._destroy(stream, Stream)

    def cuStreamSynchronize(self, stream):
        self._wait(self._stream(stream).tail)

    def cuStreamQuery(self, stream):
        require(not self._captures, "the host waits during a capture")
        if not self.work.run_until(self._stream(stream).tail):
            raise StatusError("NOT_READY")

    def cuEventCreate(self, _flags):
        self._allocating()
        return self._keep(Event(self._current))

    def cuEventDestroy(self, event):
        self._destroy(event, Event)

    def cuEventRecord(self, event, stream):
        self._stream(stream).record(self._alive(event, Event))

    def cuStreamWaitEvent(self, stream, event, _flags):
        self._stream(stream).await_event(self._alive(event, Event))

    def cuStreamBeginCapture(self, stream, _mode):
        require(not self._own(stream, Stream).capture, "a capture begins inside another")
        self._captures.append(Capture(self._stream(stream)))

    def cuStreamIsCapturing(self, stream):
        return cu.CUstreamCaptureStatus(int(self._stream(stream).capture is not None))

    def cuStreamEndCapture(self, stream):
        capture = self._stream(stream).capture
        require(capture and capture.origin is self._stream(stream), "a capture ends where it did not begin")
        self._captures.remove(capture)
        return self._keep(capture.end())

    def cuGraphInstantiate(self, graph, _flags):
        self._allocating()
        return self._keep(GraphExec(self._current, self._own(graph, Graph).tasks))

    def cuGraphLaunch(self, graph, stream):
        self._stream(stream).launch(self._own(graph, GraphExec))

    def cuGraphDestroy(self, graph):
        self._destroy(graph, Graph)

    def cuGraphExecDestroy(self, graph):
        self._destroy(graph, GraphExec)

    # The checks that they share

    @property
    def _current(self):
        require(self._contexts.stack, "no context is current")
        return self._contexts.stack[-1]

    def _allocating(self):
        require(not self._captures, "something is allocated during a capture")
        self.allocations += 1
        if self.allocations - 1 == self.failing_allocation:
            raise StatusError("OUT_OF_MEMORY")

    def _pinning(self, size, flags):
        require(flags & _DEVICE_MAP, "the stand-in has only mapped pinned memory")
        if self.memory.pinned_bytes() + size > self.pinnable_bytes:
            raise StatusError("OUT_OF_MEMORY")

    def _wait(self, tasks):
        require(not self._captures, "the host waits during a capture")
        self.work.wait_for(tasks)

    def _require_on(self, device, address, size):
        found = self.memory.holding(address, size)
        require(found.device is device and not found.on_host, f"{found} is copied as if on {device.name}")

    def _is_pinned(self, address, stream):
        found = self.memory.find(address)
        require(found or not stream.capture, "pageable memory is copied during a capture")
        require(not found or found.on_host, "device memory is taken for host memory")
        return found is not None

    def _keep(self, handle):
        self._handles[int(handle)] = handle
        return handle

    def _alive(self, handle, kind):
        found = self._handles.get(int(handle))
        require(type(found) is kind, f"{int(handle):#x} is no live {kind.__name__}")
        return found

    def _own(self, handle, kind):
        found = self._alive(handle, kind)
        require(found.device is self._current, f"{found} is used in the context of {self._current.name}")
        return found

    def _stream(self, handle):
        return self._own(handle, Stream) if int(handle) else self._default_streams[self._current]

    def _destroy(self, handle, kind):
        del self._handles[int(self._own(handle, kind))]
