from itertools import product

import pytest

from strata_compile.codegen import cache

SOURCE = 'extern "C" __global__ void one(int* to) { *to = 1; }'


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The architecture of each real compilation."""
    monkeypatch.setenv("STRATA_CACHE_DIR", str(tmp_path))
    seen, real = [], cache.compile_source
    monkeypatch.setattr(cache, "compile_source", lambda source, arch: seen.append(arch) or real(source, arch))
    return seen


def test_the_same_source_is_compiled_once(compiles):
    assert cache.compile_cached(SOURCE, "sm_90") == cache.compile_cached(SOURCE, "sm_90")
    assert compiles == ["sm_90"]


def test_the_key_covers_source_architecture_compiler_and_flags(compiles, monkeypatch):
    cache.compile_cached(SOURCE, "sm_90")
    cache.compile_cached(SOURCE.replace("1", "2"), "sm_90")
    cache.compile_cached(SOURCE, "sm_86")
    monkeypatch.setattr(cache, "compiler_version", lambda: (99, 0))
    cache.compile_cached(SOURCE, "sm_90")
    monkeypatch.setattr(cache, "compiler_flags", lambda arch: ("--other",))
    cache.compile_cached(SOURCE, "sm_90")
    assert len(compiles) == 5


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data.replace(b"ELF", b"ELK")])
def test_a_damaged_entry_is_a_miss(compiles, tmp_path, damage):
    good = cache.compile_cached(SOURCE, "sm_90").cubin
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.compile_cached(SOURCE, "sm_90").cubin == good
    assert len(compiles) == 2


def test_no_changed_byte_gives_other_code(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE_DIR", str(tmp_path))
    good = cache.Compiled(b"code", "log")
    monkeypatch.setattr(cache, "compile_source", lambda *_: good)
    cache.compile_cached("source", "sm_90")
    monkeypatch.setattr(cache, "write_file", lambda *_: None)
    (entry,) = tmp_path.iterdir()
    data = entry.read_bytes()
    for at, value in product(range(len(data)), (0, 8, 12, 14, 255)):  # some are methods of compression
        entry.write_bytes(data[:at] + bytes([value]) + data[at + 1 :])
        assert cache.compile_cached("source", "sm_90") == good


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRATA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="not cached"):
        assert cache.compile_cached(SOURCE, "sm_90").cubin.startswith(b"\x7fELF")
