"""Where commands write: results on stdout, and progress, notes and errors on stderr."""

import json
from collections.abc import Iterable
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]

# Without markup, brackets in a path or in "[[gpu]]" come out as they are. Style with rich.text.Text.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def note(message: str) -> None:
    """A message on stderr, not folded, so that a path in it can be copied whole."""
    stderr.print(message, soft_wrap=True)


def announce(step: str) -> None:
    """For a long step that may download. Under a spinner, each move of the hub's bar would take a line."""
    if stderr.is_terminal:
        stderr.print(f"{step}...", style="dim")


def new_table(words: Iterable[str], figures: Iterable[str]) -> Table:
    """From the headings of its columns: first those of words, then those of figures."""
    table = Table(box=box.ROUNDED, border_style="dim")
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", overflow="fold")
    return table
