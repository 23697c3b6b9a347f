"""The program that renders chat templates for template.py: a line of JSON in, and a line out.

Templates are written for transformers, so they get its Jinja settings, filters and variables.
It runs as a script, and imports nothing of this project, so that it starts quickly.
"""

import faulthandler
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its input does
    for line in sys.stdin.buffer:
        print(json.dumps(_outcome(*json.loads(line))), flush=True)


def _outcome(
    source: str, variables: dict[str, object], seconds: float, memory_bytes: int, characters: int
) -> tuple[str, str]:
    faulthandler.dump_traceback_later(2 * seconds, exit=True)  # in case no parent is left to end it
    try:
        with _growing_by_at_most(memory_bytes):
            parts = []
            for part in _compiled(source).generate(variables):
                parts.append(part)
                if (characters := characters - len(part)) < 0:
                    return "long", ""
            return "text", "".join(parts)
    except MemoryError:
        return "large", ""
    except TemplateSyntaxError as error:
        return "refused", f"is damaged in line {error.lineno}: {error!s:.1000}"
    except Exception as error:  # a template is a program, and may raise anything
        return "refused", f"refuses this prompt: {error!s:.1000}"
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def _growing_by_at_most(memory_bytes: int) -> Iterator[None]:
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + memory_bytes
    resource.setrlimit(resource.RLIMIT_AS, (most if soft < 0 else min(most, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    """A template comes with a downloaded file, so it runs in the sandbox."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    sandbox.filters |= {"tojson": _to_json, "from_json": json.loads}
    sandbox.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
        # The class itself would lend out `dict.update` and the like, which the sandbox bars on an instance.
        "dict": lambda *pairs, **named: dict(*pairs, **named),
        "namespace": _namespace,
    }
    return sandbox.from_string(source)


class _OwnList(list[object]):
    """A list in a namespace. It is a copy, so changing it changes nothing that the template was given."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        """Kimi's templates keep a queue of the calls that wait for their results."""
        queueing = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return queueing or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Python looks up some methods by names that start with an underscore, so a template may set none."""

    def __setitem__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, _OwnList(value) if isinstance(value, list) else value)


def _namespace(*pairs: Any, **named: object) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*pairs, **named).items():
        namespace[name] = value
    return namespace


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, and models were not trained on that."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


if __name__ == "__main__":
    main()
