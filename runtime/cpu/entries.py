"""The native functions that Python calls, and their cache on disk."""

import hashlib
import os
import pickle
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from numba import config, njit
from numba.core import caching, serialize
from numba.core.types.function_type import CompileResultWAP

from strata_compile.formats.files import cache_folder
from strata_compile.runtime.cpu.compiler import revision
from strata_compile.runtime.cpu.native import OPTIONS

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _CheckedResult(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Adds a digest. numba has none, and would run damaged code that still unpickles."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(result))
        return self._digest(data), data

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        digest, data = stored
        if self._digest(data) != digest:
            return None  # a miss
        return super().rebuild(context, pickle.loads(data))

    def _digest(self, data: bytes) -> bytes:
        """With the entry's name, so that another function's code does not pass."""
        return hashlib.sha256(os.fsencode(self.filename_base) + data).digest()


class _CheckedCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CheckedResult


def entry(function: _Function) -> _Function:
    """Compiled for Python to call, and cached on disk with all that it calls."""
    return _cached(function, OPTIONS)


def callback(function: _Function) -> _Function:
    """An entry that native code can also call by its address, without being compiled together with it."""
    return _cached(function, OPTIONS | {"no_cfunc_wrapper": False})


def address_of(function: Any) -> int:
    """Of a callback that has had its first call."""
    (compiled,) = function.overloads.values()
    return int(CompileResultWAP(compiled).address)


def _cached(function: _Function, options: dict[str, Any]) -> _Function:
    function.__qualname__ += f"_{revision()}"  # numba itself notices changes in the function's own file only
    compiled = njit(function, **options)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles it
        compiled._cache = _cache_of(function)  # what `cache=True` sets
    return cast(_Function, compiled)


def _cache_of(function: Callable[..., Any]) -> _CheckedCache:
    with suppress(RuntimeError):  # numba found no folder of its own that it may write
        return _CheckedCache(function)
    usual = config.CACHE_DIR
    try:
        config.CACHE_DIR = str(cache_folder() / "numba")  # it takes no argument, and reads this only now
        return _CheckedCache(function)
    finally:
        config.CACHE_DIR = usual


def first_call(function: Any, *arguments: Any) -> Any:
    """Of an entry, which numba then loads or compiles. A fault of its cache, which it raises, is a miss."""
    try:
        return function(*arguments)
    except Exception as error:  # a damaged pickle may raise anything; what is no such fault comes again
        if function.signatures:
            warnings.warn(f"The CPU pool's code was not cached: {error}", stacklevel=2)
        else:
            function.recompile()  # empties its cache
        return function(*arguments)
