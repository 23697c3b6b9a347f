"""Runs the examples of the README and the manual on the wheel, with Granite as model.gguf.

A page's blocks run in order, in a folder of its own, and its Python blocks are one program. A comment on the
line before a block sets it apart: `<!-- file: NAME -->` saves it, and `<!-- not run: WHY -->` leaves it out.
"""

import random
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest

from support.installs import CHECKOUT, Install
from support.llama_cpp import prepared
from support.machine_files import CSV
from support.profile_files import dump
from support.sample_text import TEXT

pytestmark = pytest.mark.install

BLOCK = re.compile(r"^(?:<!-- (file|not run): (.+?) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SERVE = re.compile(r"^(strata-compile serve .*)$", re.MULTILINE)
PORT, PATIENCE_S = 8000, 600
TEXTS = {
    "chats.txt": TEXT[:500],
    "notes.md": TEXT[500:1000],
    "nvidia-smi.txt": CSV,
    "desk.toml": '[[gpu]]\nname = "RTX 5080"\n',
}


def examples(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [each[1:] for each in blocks if each[0] == "file" or (not each[0] and each[2] in ("sh", "python"))]


PAGES = [page for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))) if examples(page)]


@pytest.fixture(scope="module")
def full(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    return Install(folder, f"{wheel}[serve,torch]", "openai", "-c", CHECKOUT / ".ci" / "constraints.txt")


@pytest.fixture(scope="module")
def given(full, tmp_path_factory):
    """What the pages take a reader to have."""
    folder = tmp_path_factory.mktemp("given")
    (folder / "model.gguf").symlink_to(prepared() / "granite-Q4_K_M.gguf")
    for name, text in TEXTS.items():
        (folder / name).write_text(text, encoding="utf-8")
    rng = random.Random(0)
    flash_next = ((layer, rng.sample(range(512), 10)) for _ in range(64) for layer in range(48))
    (folder / "trace.bin").write_bytes(dump(*flash_next))
    for line in (
        "profile record model.gguf --text chats.txt -o chat.csv.gz",
        "profile record model.gguf --text notes.md -o code.csv.gz",
        "build model.gguf --gpu RTX3090 -o artifact",
    ):
        full.run("strata-compile", *line.split(), cwd=folder)
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, full, given, tmp_path):
    folder, program = shutil.copytree(given, tmp_path / "work", symlinks=True), ""
    with ExitStack() as servers:
        for name, language, text in examples(page):
            if name:
                (folder / name).write_text(text, encoding="utf-8")
            elif language == "python":
                program += text
            else:
                for part in filter(str.strip, SERVE.split(text)):
                    if SERVE.fullmatch(part):
                        serve(servers, part, full, folder)
                    else:
                        full.run("bash", "-euo", "pipefail", "-c", part, cwd=folder)
        if program:
            full.run("python", "-c", program, cwd=folder)


def serve(stack, line, install, folder):
    """Returns once it listens. It serves until the next one starts, or the page ends."""
    stack.close()
    socket.create_server(("127.0.0.1", PORT)).close()  # or the examples would talk to someone else's
    server = subprocess.Popen(["bash", "-c", f"exec {line}"], cwd=folder, env=install.environment)
    stack.enter_context(server)
    stack.callback(server.terminate)
    deadline = time.monotonic() + PATIENCE_S
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", PORT)):
                return
        assert server.poll() is None and time.monotonic() < deadline, line
        time.sleep(0.5)
