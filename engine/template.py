"""Runs a chat template within limits of time and memory.

Jinja's sandbox has no such limits, and one expression can take hours or gigabytes. So a template runs in
another process, which is kept for the next prompt, and killed if it goes too far.
"""

import atexit
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from strata_compile.formats.errors import InputError, StrataError

_SECONDS, _GLANCE_SECONDS = 5, 0.05
_MEMORY_BYTES, _CHARACTERS = 2**28, 2**20  # each grows with the conversation
_RUNAWAYS = {
    "slow": "does not finish within a few seconds",
    "large": "takes too much memory",
    "long": "makes far more text than the conversation has",
}


class TemplateRefusalError(InputError):
    """The template ended with an error of its own."""


def render_template(source: str, variables: Mapping[str, object]) -> str:
    """`variables` reach it as JSON would carry them. Several threads may call this at once."""
    given = f"{json.dumps(source)}, {json.dumps(variables, default=str)}"
    memory_bytes, characters = _MEMORY_BYTES + 32 * len(given), _CHARACTERS + 4 * len(given)
    renderer = _idle_renderer() or _Renderer()
    try:
        kind, text = renderer.ask(f"[{given}, {_SECONDS}, {memory_bytes}, {characters}]\n", memory_bytes)
        if kind in _RUNAWAYS:
            raise InputError(f"The model's chat template {_RUNAWAYS[kind]}, so it was stopped.")
    except BaseException:
        renderer.close()
        raise
    _idle.append(renderer)
    if kind == "refused":
        raise TemplateRefusalError(f"The model's chat template {text}")
    return text


def start_renderer() -> None:
    """Returns at once. The process then starts during other work, and the first prompt need not wait."""
    _idle.append(_idle_renderer() or _Renderer())


class _Renderer:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("template_process.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(folder) for folder in sys.path if folder)},
        )
        self._started = False

    def ask(self, line: str, memory_bytes: int) -> tuple[str, str]:
        """The kind of outcome, and its text."""
        if not self._started:  # a slow start is not the template's fault
            self._exchange(json.dumps(["", {}, 60, _MEMORY_BYTES, 0]) + "\n")
            self._started = True
        deadline = time.monotonic() + _SECONDS
        with ThreadPoolExecutor(1, "template") as thread:
            reply = thread.submit(self._exchange, line)
            try:
                while not wait([reply], _GLANCE_SECONDS).done:
                    if time.monotonic() > deadline:
                        return "slow", ""
                    if self._resident_bytes() > memory_bytes:  # only Linux lets it limit itself
                        return "large", ""
                return reply.result()
            finally:
                if not reply.done():
                    self.process.kill()

    def close(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()

    def _exchange(self, line: str) -> tuple[str, str]:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(line.encode())
            self.process.stdin.flush()
            kind, text = json.loads(self.process.stdout.readline())
        except (OSError, ValueError) as error:
            raise StrataError("The process that runs the chat template ended without an answer.") from error
        return kind, text

    def _resident_bytes(self) -> int:
        with suppress(psutil.Error):
            own = psutil.Process(self.process.pid)  # on Windows, a launcher whose child is Python
            return sum(each.memory_info().rss for each in (own, *own.children()))
        return 0


_idle: list[_Renderer] = []


def _idle_renderer() -> _Renderer | None:
    with suppress(IndexError):
        while (renderer := _idle.pop()).process.poll() is not None:
            renderer.close()
        return renderer
    return None


@atexit.register
def _close_idle() -> None:
    while renderer := _idle_renderer():
        renderer.close()
