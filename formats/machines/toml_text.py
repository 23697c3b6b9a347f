"""TOML as people save it."""

import tomllib
from typing import Any

from strata_compile.formats.disk.text_file import loose_text, plain_line_ends
from strata_compile.formats.limits import MOST_TOML_BYTES, MOST_TOML_DOTS


class TomlError(ValueError):
    """Its message is a clause, for the caller to frame with the file's name."""


def parse_toml(data: bytes) -> dict[str, Any]:
    if len(data) > MOST_TOML_BYTES:
        raise TomlError(f"it is larger than {MOST_TOML_BYTES >> 10} KiB, which is the limit")
    text = plain_line_ends(loose_text(data)).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if any(line.count(".") > MOST_TOML_DOTS for line in text.split("\n")):
        raise TomlError(f"a line has more than {MOST_TOML_DOTS} dots, which is the limit")
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise TomlError("it is nested too deeply") from error
    except ValueError as error:
        raise TomlError(str(error)[-200:]) from error
