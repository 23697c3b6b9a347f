"""Whole models whose files have holes, have changed, or change under the server."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch

from strata_compile.integrations import load_model
from strata_compile.runtime import InputError
from support.artifacts import build_for
from support.command import run
from support.tiny_gguf import TinyGguf
from support.tiny_models import save_tiny

pytestmark = pytest.mark.torch

MAIN = "from strata_compile.cli.main import main; main()"
linux = pytest.mark.skipif(sys.platform != "linux", reason="it changes mapped files")


def offset_of(path, name):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return (
        end + next(entry for key, entry in json.loads(data[8:end]).items() if name in key)["data_offsets"][0]
    )


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.fixture
def checkpoints(tmp_path):
    """An artifact, and the weights of a copy of its model."""
    model = save_tiny("qwen3_moe", tmp_path / "model", dtype=torch.float32)
    return build_for(model, tmp_path / "artifact", 16), Path(shutil.copytree(model, tmp_path / "dense"))


def test_generate_and_record_refuse_an_unfinished_download(tmp_path):
    path = Path(TinyGguf().write(tmp_path)[0])
    size = path.stat().st_size
    patch(path, size // 3, bytes(size - size // 3))
    (text := tmp_path / "text.txt").write_text("Why not?")
    artifact = build_for(path, tmp_path / "artifact", 4)
    for outcome in (
        run("generate", artifact, "--backend", "cpu", "--max-tokens", 2, "--prompt", "Why?"),
        run("profile", "record", path, "--text", text, "-o", tmp_path / "trace.csv"),
    ):
        assert outcome.status == 2 and f"{path} has zeros in" in outcome.stderr


def test_the_dense_checkpoint_may_have_no_hole_and_may_not_change(checkpoints):
    artifact, dense = checkpoints
    path = dense / "model.safetensors"
    whole, offset = path.read_bytes(), offset_of(path, "embed_tokens")
    patch(path, offset + 100, bytes(20_000))
    with pytest.raises(InputError, match=f"{path} has zeros in model.embed_tokens"):
        load_model(artifact, backend="cpu", dense=dense)
    path.write_bytes(whole)
    patch(path, offset_of(path, "experts.") + 100, bytes(4000))  # its experts are never used
    load_model(artifact, backend="cpu", dense=dense).routed_experts.close()
    patch(path, offset, b"\1\2")
    with pytest.raises(InputError, match=f"{path} has changed .* model.embed_tokens"):
        load_model(artifact, backend="cpu", dense=dense)
    outcome = run("verify", artifact, "--backend", "cpu", "--dense", dense)
    assert outcome.status == 1 and f"{path} has changed" in outcome.stderr


@contextmanager
def serving(artifact, *flags):
    def ask(route, body=None):
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as client:
            headers = {"Content-Type": "application/json"}
            client.request("POST" if body else "GET", route, body and json.dumps(body), headers)
            answer = client.getresponse()
            return answer.status, json.loads(answer.read())

    command = [sys.executable, "-c", MAIN, "serve", artifact, "--backend", "cpu", "--port", "0", *flags]
    variables = {name: value for name, value in os.environ.items() if name != "STRATA_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r":(\d+)/v1", line)))
            yield ask
        finally:
            server.kill()


PROMPT = {"prompt": "Why?", "max_tokens": 4, "temperature": 0}


@linux
def test_a_server_outlives_a_touch_and_names_a_file_that_is_cut_short(tmp_path):
    path = Path(TinyGguf().write(tmp_path)[0])
    with serving(build_for(path, tmp_path / "artifact", 4)) as ask:
        wanted = ask("/v1/completions", PROMPT)[1]["choices"]
        path.touch()
        assert ask("/health")[0] == 200 and ask("/v1/completions", PROMPT)[1]["choices"] == wanted
        os.truncate(path, 4096)
        for _ in range(2):
            status, answer = ask("/v1/completions", PROMPT)
            assert status == 500 and f"{path} was cut short" in answer["error"]["message"]
            assert ask("/health")[0] == 503


@linux
def test_health_fails_without_a_request_once_a_file_is_overwritten(checkpoints):
    artifact, dense = checkpoints
    path = dense / "model.safetensors"
    with serving(artifact, "--dense", dense) as ask:
        patch(path, offset_of(path, "embed_tokens"), b"\1\2")
        status, answer = ask("/health")
        assert status == 503 and str(dense) not in answer["error"]["message"]  # this route needs no key
        status, answer = ask("/v1/completions", PROMPT)
        assert status == 500 and f"{path} was overwritten" in answer["error"]["message"]
