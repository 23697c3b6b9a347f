"""What the commands that run a whole model share: options, quiet libraries, and the turn to transformers."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common.collector import collector_paused
from strata_compile.cli.common.output import note
from strata_compile.formats.errors import StrataError

if TYPE_CHECKING:
    from strata_compile.engine.decoder import Decoder
    from strata_compile.families import NoFamilyError
    from strata_compile.formats.artifact import Artifact
    from strata_compile.formats.tokenizer import Tokenizer

DenseOption = Annotated[
    str | None,
    typer.Option("--dense", metavar="MODEL", help="Take all but the routed experts from this checkpoint."),
]
CompileOption = Annotated[
    bool,
    typer.Option(
        "--compile/--no-compile",
        help="On a card, compile what runs in transformers: a slower start, and faster tokens.",
    ),
]


@contextmanager
def quiet_libraries() -> Iterator[None]:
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


@collector_paused()
def tokenizer_of(source: str) -> "Tokenizer":
    from strata_compile.engine.extras import require_extra
    from strata_compile.formats.tokenizer import NoTokenizerJsonError, open_tokenizer

    try:
        return open_tokenizer(source)
    except NoTokenizerJsonError:
        require_extra("torch", f"{source} has no tokenizer.json. Reading another kind of tokenizer")
        from strata_compile.integrations.tokenizer import open_any_tokenizer

        return open_any_tokenizer(source)


@contextmanager
def decoder_of(
    artifact: "Artifact",
    backend: str | None,
    model: str | None,
    dense: str | None,
    *,
    compiled: bool,
    one_answer: bool = False,
) -> Iterator["Decoder"]:
    """The compiled model if there is a family, and else transformers. The last two arguments are for that."""
    from strata_compile.engine.decoder import CompiledDecoder
    from strata_compile.engine.opening import open_model
    from strata_compile.families import NoFamilyError

    try:
        lm = open_model(artifact, backend=backend, model=model, dense=dense)
    except NoFamilyError as error:
        turn_to_transformers(error)
    else:
        with lm:
            yield CompiledDecoder(lm)
        return
    from strata_compile.integrations.generation.decoder import open_decoder

    with open_decoder(artifact, backend, model, dense, compiled, one_answer) as decoder:
        yield decoder


def turn_to_transformers(cause: "NoFamilyError") -> None:
    from strata_compile.engine.extras import require_extra

    require_extra("torch", f"{cause}\nRunning it in transformers")
    note(f"The dense part runs in transformers, which is slower, since {cause.reason}.")
