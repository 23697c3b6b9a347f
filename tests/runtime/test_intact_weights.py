"""Files with holes, files that have changed since their first load, and files that change while loaded."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

from strata_compile.runtime import InputError, StrataError, load
from support.artifacts import build_for
from support.checkpoints import floats, write_gguf, write_safetensors, write_split_gguf
from support.command import run

HIDDEN, FFN, EXPERTS, LAYERS = 256, 128, 4, 2
SHAPES = {"gate": (FFN, HIDDEN), "up": (FFN, HIDDEN), "down": (HIDDEN, FFN)}
X, IDS, ROUTING = floats(1, HIDDEN, dtype=np.float32), np.array([[0, 2]]), np.ones((1, 2), np.float32)
KINDS = ("gguf", "split", "safetensors")
linux = pytest.mark.skipif(sys.platform != "linux", reason="it changes mapped files, and counts reads")


class Files:
    """A model whose every tensor can be found in its files by its random bytes."""

    def __init__(self, folder, kind, prepare=lambda tensors: None):
        self.folder, self.artifact = folder / "model", folder / "artifact"
        self.folder.mkdir()
        self.tensors = {"embedding": floats(300, HIDDEN) / 16, "head": floats(300, HIDDEN) / 16}
        for layer in range(LAYERS):
            self.tensors[f"{layer}.q"] = floats(HIDDEN, HIDDEN)
            self.tensors[f"{layer}.o"] = floats(HIDDEN, HIDDEN)
            self.tensors[f"{layer}.bias"] = floats(16384)
            self.tensors |= {f"{layer}.{role}": floats(EXPERTS, *SHAPES[role]) / 16 for role in SHAPES}
        prepare(self.tensors)
        self.source = self._safetensors() if kind == "safetensors" else self._gguf(kind == "split")

    def _gguf(self, split):
        names = {"embedding": "token_embd.weight", "head": "output.weight"}
        for layer in range(LAYERS):
            parts = {"q": "attn_q.weight", "o": "attn_output.weight", "bias": "attn_q.bias"}
            parts |= {role: f"ffn_{role}_exps.weight" for role in SHAPES}
            names |= {f"{layer}.{part}": f"blk.{layer}.{name}" for part, name in parts.items()}
        tensors = {name: self.tensors[key] for key, name in names.items()}
        if split:
            return write_split_gguf(self.folder, tensors, embedding_length=HIDDEN)[0]
        return write_gguf(self.folder / "tiny.gguf", tensors, embedding_length=HIDDEN)

    def _safetensors(self):
        dense = {
            "model.embed_tokens.weight": self.tensors["embedding"],
            "lm_head.weight": self.tensors["head"],
        }
        shards = []
        for layer in range(LAYERS):
            parts = {"q": "q_proj.weight", "o": "o_proj.weight", "bias": "q_proj.bias"}
            dense |= {
                f"model.layers.{layer}.self_attn.{parts[p]}": self.tensors[f"{layer}.{p}"] for p in parts
            }
            shards.append(
                {
                    f"model.layers.{layer}.mlp.experts.{expert}.{role}_proj.weight": matrix
                    for role in SHAPES
                    for expert, matrix in enumerate(self.tensors[f"{layer}.{role}"])
                }
            )
        return write_safetensors(self.folder, dense, *shards, hidden_size=HIDDEN)

    def find(self, key, expert=None):
        """The file that holds a matrix, and its offset."""
        data = (self.tensors[key] if expert is None else self.tensors[key][expert]).tobytes()
        return next((path, at) for path in self.folder.iterdir() if (at := path.read_bytes().find(data)) >= 0)

    def build(self, folder=None):
        return build_for(self.source, folder or self.artifact, 4)

    def answer(self, artifact=None, **options):
        with load(artifact or self.artifact, backend="cpu", **options) as experts:
            return experts.forward(0, X, IDS, ROUTING)

    def verify(self, *flags):
        return run("verify", self.artifact, "--backend", "cpu", *flags)


def patch(path, offset, data, keep_date=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    if keep_date:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(params=KINDS)
def files(request, tmp_path):
    return Files(tmp_path, request.param)


@pytest.fixture
def one(tmp_path):
    made = Files(tmp_path, "gguf")
    made.build()
    return made


def test_the_experts_of_a_plan_without_a_graph_are_verified_though_the_dense_part_is_faulty(one):
    verified = one.verify()
    assert verified.status == 0, verified.stderr
    assert "not compared whole, since qwen3moe.rope.freq_base is missing\n" in verified.stdout


def test_an_unfinished_download_is_planned_but_loads_only_once_it_is_whole(files):
    path, _ = files.find("1.up", 0)
    whole = path.read_bytes()
    patch(path, len(whole) // 3, bytes(len(whole) - len(whole) // 3))
    files.build()
    with pytest.raises(InputError, match=f"{path.name} has zeros in (?s:.*)download"):
        files.answer()
    assert path.name in files.verify().stderr
    path.write_bytes(whole)
    assert files.answer().any() and files.verify().status == 0


@pytest.mark.parametrize("place", [("0.gate", 0), ("0.q",), ("embedding",)])
def test_one_missing_piece_is_found(files, place):
    path, offset = files.find(*place)
    patch(path, offset + 1100, bytes(20_000))
    files.build()
    with pytest.raises(InputError, match=f"{path.name} has zeros in"):
        files.answer()


def test_a_file_with_nothing_but_its_header_is_refused(files):
    path, _ = files.find("1.up", 0)
    if path.suffix == ".gguf":
        start = gguf.GGUFReader(path).data_offset
    else:
        start = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    size = path.stat().st_size
    os.truncate(path, start)
    os.truncate(path, size)
    files.build()
    with pytest.raises(InputError, match=f"{path.name} has zeros in"):
        files.answer()


def test_a_missing_piece_is_found_where_rows_line_up_with_it(tmp_path):
    files = Files(tmp_path, "safetensors")
    path, _ = files.find("0.up", 0)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((4088).to_bytes(8, "little") + data[8:end].ljust(4088) + data[end:])
    patch(path, 2 << 16, bytes(1 << 16))
    files.build()
    with pytest.raises(InputError, match=f"{path.name} has zeros in"):
        files.answer()


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_may_have_zeros_of_its_own(tmp_path, kind):
    def prepare(tensors):
        tensors["embedding"][200:] = tensors["head"][200:] = 0  # a padded vocabulary
        tensors["0.bias"][:] = tensors["1.bias"][5000:] = 0
        tensors["0.o"][:] = 0  # a layer that a merge has muted
        for layer in range(LAYERS):
            tensors[f"{layer}.down"][..., 100:] = 0  # a padded FFN
            for role in SHAPES:
                tensors[f"{layer}.{role}"][1::2] = 0  # pruned experts, of which one ends its file
            tensors[f"{layer}.gate"][:, 100:] = tensors[f"{layer}.up"][:, 10:70] = 0

    files = Files(tmp_path, kind, prepare)
    files.build()
    gate, up, down = (files.tensors[f"0.{role}"][IDS[0]].astype(np.float64) for role in SHAPES)
    inner = (gate @ X[0]) / (1 + np.exp(-gate @ X[0])) * (up @ X[0])
    assert np.allclose(files.answer()[0], np.einsum("ehf,ef->h", down, inner), atol=1e-4)


@pytest.mark.parametrize("place", [("0.gate", 0), ("1.o",), ("0.bias",)])
def test_a_change_after_the_first_load_is_refused_until_it_is_undone(files, place):
    files.build()
    wanted, (path, offset) = files.answer(), files.find(*place)
    whole = path.read_bytes()
    patch(path, offset + 6, bytes([whole[offset + 6] ^ 1]), keep_date=True)
    with pytest.raises(InputError, match=f"{path.name} has changed (?s:.*)strata-compile build"):
        files.answer()
    outcome = files.verify("--json")
    assert outcome.status == 1 and path.name in json.loads(outcome.stdout)["faults"][0]
    path.write_bytes(whole)
    assert np.array_equal(files.answer(), wanted) and "as first loaded" in files.verify().stdout


def test_a_model_that_was_replaced_on_purpose_loads_after_another_build(one, tmp_path):
    before, (path, offset) = one.answer(), one.find("0.gate", 0)
    patch(path, offset, floats(4, HIDDEN).tobytes())
    assert not np.allclose(one.answer(one.build(tmp_path / "second")), before)
    one.artifact = one.artifact.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="has changed"):
        one.answer()
    assert np.array_equal(one.answer(one.build()), one.answer(tmp_path / "second"))


def test_a_changed_vocabulary_is_refused(tmp_path):
    files = Files(tmp_path, "gguf")
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(files.source).tensors}
    write_gguf(files.source, tensors, embedding_length=HIDDEN, words=["left", "right"])
    files.answer(files.build())
    patch(files.source, files.source.read_bytes().index(b"right"), b"wrong")
    with pytest.raises(InputError, match=r"has changed .* in the header"):
        files.answer()


def test_a_file_that_is_touched_copied_or_moved_loads_unless_it_differs(files, tmp_path):
    files.build()
    wanted, (path, offset) = files.answer(), files.find("0.gate", 0)
    path.touch()
    assert np.array_equal(files.answer(), wanted)
    inside = files.source.relative_to(files.folder)
    copy = Path(shutil.copytree(files.folder, tmp_path / "copy", copy_function=shutil.copy))
    assert np.array_equal(files.answer(model=copy / inside), wanted)
    assert np.array_equal(files.answer(model=files.folder.rename(tmp_path / "moved") / inside), wanted)
    patch(copy / path.name, offset, floats(8).tobytes())
    with pytest.raises(InputError, match="has changed"):
        files.answer(model=copy / inside)


@linux
def test_only_a_first_load_and_verify_read_the_whole_file(one, tmp_path):
    def read_bytes(action):
        before = psutil.Process().io_counters().read_chars
        action()
        return psutil.Process().io_counters().read_chars - before

    one.answer(), one.verify()  # they import and compile what they need
    one.source.touch()
    first, later, verified = map(read_bytes, (one.answer, one.answer, one.verify))
    assert min(first, verified) - later > 0.95 * one.source.stat().st_size


def test_a_damaged_cache_is_a_miss(one, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE_DIR", str(tmp_path / "cache"))
    wanted, entries = one.answer(), list((tmp_path / "cache" / "weights").iterdir())
    for entry in entries:
        patch(entry, 40, b"damage")
    assert entries and np.array_equal(one.answer(), wanted)


def test_without_a_cache_it_warns_and_still_finds_holes(one, tmp_path, monkeypatch):
    wanted = one.answer()
    monkeypatch.setenv("STRATA_CACHE_DIR", str(one.source / "below a file"))
    with pytest.warns(UserWarning, match="digests were not cached; set STRATA_CACHE_DIR"):
        assert np.array_equal(one.answer(), wanted)
    path, offset = one.find("0.gate", 0)
    patch(path, offset + 1100, bytes(20_000))
    with pytest.raises(InputError, match="has zeros in"):
        one.answer()


@linux
def test_a_file_that_is_overwritten_while_loaded_gives_an_error_for_good(files):
    path, offset = files.find("0.gate", 0)
    whole = path.read_bytes()
    with load(files.build(), backend="cpu") as experts:
        tensors = [experts.buffer(values) for values in (X, IDS.astype(np.int32), ROUTING)]
        with experts.capture() as graph:
            experts.forward(0, *tensors, out=experts.buffer(X))
        patch(path, offset, floats(4, HIDDEN).tobytes(), keep_date=True)
        for use in (lambda: experts.forward(0, X, IDS, ROUTING), graph.replay, experts.check):
            with pytest.raises(StrataError, match=f"{path.name} was overwritten"):
                use()
            path.write_bytes(whole)


@linux
def test_a_loaded_file_may_be_touched_renamed_replaced_by_a_rename_or_deleted(one, tmp_path):
    other = tmp_path / "other"
    with load(one.artifact, backend="cpu") as experts:
        wanted = experts.forward(0, X, IDS, ROUTING)
        for change in (
            one.source.touch,
            lambda: one.source.rename(other),
            lambda: other.rename(one.source),
            lambda: (other.write_bytes(b"new"), other.replace(one.source)),
            one.source.unlink,
        ):
            change()
            assert np.array_equal(experts.forward(0, X, IDS, ROUTING), wanted)


_CUT = """
import mmap, os, sys
import numpy as np
from strata_compile.runtime import StrataError, load

artifact, path, other = sys.argv[1:]
experts, whole = load(artifact, backend="cpu"), open(path, "rb").read()
call = [np.ones((9, 256), np.float32), np.tile(np.int32([0, 2]), (9, 1)), np.ones((9, 2), np.float32)]
wanted = experts.forward(0, *call)
os.truncate(path, 4096)
try:
    experts.forward(0, *call)
except StrataError as error:
    print(error, flush=True)
open(path, "wb").write(whole)
print(np.array_equal(load(artifact, backend="cpu").forward(0, *call), wanted), flush=True)
with open(other, "w+b", buffering=0) as file:
    file.write(bytes(4096))
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    print(own[0])
"""


@linux
def test_a_file_that_is_cut_while_loaded_gives_an_error_and_other_bus_errors_still_kill(one, tmp_path):
    command = [sys.executable, "-c", _CUT, one.artifact, one.source, tmp_path / "other"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert ended.stdout.startswith(f"{one.source} was cut short"), (ended.returncode, ended.stderr)
    assert ended.stdout.endswith("True\n") and ended.returncode == -signal.SIGBUS
