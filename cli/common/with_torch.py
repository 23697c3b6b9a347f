"""What the commands that run a whole model share: options, and quiet libraries."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from strata_compile.formats.errors import StrataError

DenseOption = Annotated[
    str | None,
    typer.Option("--dense", metavar="MODEL", help="Take all but the routed experts from this checkpoint."),
]
CompileOption = Annotated[
    bool,
    typer.Option(
        "--compile/--no-compile",
        help="On a card, compile a dense part that has no kernels: a slower start, and faster tokens.",
    ),
]


@contextmanager
def with_torch() -> Iterator[None]:
    """Within it, the libraries' advice and deprecations are not shown, since a user cannot act on them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(torch|transformers|huggingface_hub)\b")
        warnings.simplefilter("ignore", FutureWarning)
        logging.disable(logging.WARNING)
        try:
            yield
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # torch is not imported here
                raise
            raise StrataError(
                "torch ran out of memory on a card.\n"
                "Close what else is using it, or build again with a larger --vram-reserve-mib."
            ) from error
        finally:
            logging.disable(logging.NOTSET)
