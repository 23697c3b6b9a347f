"""strata-compile serve"""

import errno
import ipaddress
import os
import re
import signal
import socket
import warnings
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata_compile.cli.common import answers, inputs
from strata_compile.cli.common.loaded import BackendOption, ModelOption
from strata_compile.cli.common.output import announce, note, stderr
from strata_compile.cli.common.ranks import follow, join_cluster, lead, require_ranks
from strata_compile.cli.common.source import SourceArgument, artifact_of, is_artifact
from strata_compile.cli.common.whole_model import (
    CompileOption,
    DenseOption,
    Running,
    decoder_of,
    quiet_libraries,
    tokenizer_of,
)
from strata_compile.formats.disk.files import read_file
from strata_compile.formats.disk.text_file import plain_line_ends, unicode_text
from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.kernels.batch import MOST_SEQUENCES

if TYPE_CHECKING:
    from strata_compile.formats.tokenizer import Tokenizer

_KEY_VARIABLE = "STRATA_API_KEY"
_SILENT_SECONDS = 2
_KEEPING_FLAGS = "--conversations-ram", "--conversations-dir", "--conversations-disk"


@inputs.with_inputs
def serve(
    source: SourceArgument,
    given: inputs.Given,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_keys: Annotated[
        list[str] | None,
        typer.Option(
            "--api-key",
            metavar="KEY",
            help=f"Clients must send it. Repeat it for more. By default {_KEY_VARIABLE}.",
        ),
    ] = None,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--allow-host", metavar="NAME", help="Answer to this name too. Repeat it for more."),
    ] = None,
    origins: Annotated[
        list[str] | None,
        typer.Option("--allow-origin", metavar="URL", help="Let its web pages in. Repeat it for more."),
    ] = None,
    queue: Annotated[int, typer.Option(min=0, metavar="N", help="How many requests may wait.")] = 16,
    parallel: Annotated[
        int, typer.Option(min=1, max=MOST_SEQUENCES, metavar="N", help="How many are answered at once.")
    ] = 4,
    conversations_ram: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="For idle conversations. By default, part of what is free."),
    ] = None,
    conversations_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep them here too, so that they outlast a restart.")
    ] = None,
    conversations_disk: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most for that folder. By default 32GiB.")
    ] = None,
    alias: Annotated[str | None, typer.Option(metavar="NAME", help="The model's name for clients.")] = None,
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja template to use in place of the model's.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="This and the next six are for requests that set none.")
    ] = None,
    top_k: answers.TopKOption = None,
    top_p: answers.TopPOption = None,
    min_p: answers.MinPOption = None,
    repetition_penalty: answers.RepetitionOption = None,
    presence_penalty: Annotated[
        float | None,
        typer.Option(metavar="F", help="Taken from the logit of each token already in the answer."),
    ] = None,
    frequency_penalty: Annotated[
        float | None, typer.Option(metavar="F", help="The same, for each time that it is there.")
    ] = None,
    compiled: CompileOption = True,
    backend: BackendOption = None,
    model: ModelOption = None,
    dense: DenseOption = None,
) -> None:
    """Serve the whole model by OpenAI's and Anthropic's APIs."""
    from strata_compile.cli.common.needed_experts import remembering
    from strata_compile.engine.generator import Generator
    from strata_compile.engine.keeping import keeping_from
    from strata_compile.engine.opening import dense_source
    from strata_compile.engine.sampling import sampling_with
    from strata_compile.engine.serving.access import Allowed
    from strata_compile.engine.serving.app import make_app
    from strata_compile.engine.serving.server import Server
    from strata_compile.engine.serving.worker import Worker
    from strata_compile.runtime.loading import cards_starting

    source, ranks = join_cluster(source)
    running = Running.of(given, backend, model, dense, compiled, parallel)
    if ranks and ranks.part.rank:
        follow(ranks, artifact_of(source, given, running), running)
        return
    keeping = keeping_from(conversations_ram, conversations_dir, conversations_disk, _KEEPING_FLAGS)
    keys, template = _api_keys(api_keys), chat_template and _read_template(chat_template)
    flags = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    flags |= {
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
    }
    sampling = {name: value for name, value in flags.items() if value is not None}
    sampling_with({}, None, None, **sampling)  # a slip shows before the model loads
    with _listen(host, port) as listener, quiet_libraries(), ExitStack() as stack:
        address, port = listener.getsockname()[:2]
        on_loopback = ipaddress.ip_address(address).is_loopback
        allowed = Allowed.from_flags([*(hosts or ()), *[host] * on_loopback], origins or ())
        if not keys and not on_loopback:
            warnings.warn(
                f"Anyone who can reach {address} can use the model. Set {_KEY_VARIABLE} or give --api-key.",
                stacklevel=1,
            )
        artifact = artifact_of(source, given, running)
        require_ranks(manifest := artifact.manifest, ranks)
        announce("Loading the model")
        stack.enter_context(cards_starting(backend, manifest))
        tokenizer = tokenizer_of(dense_source(manifest.model, model, dense))
        if template:
            tokenizer = _with_template(tokenizer, template)
        loss = Future[StrataError]()  # of one of a cluster's hosts
        opening = partial(lead, ranks, on_loss=loss.set_result) if ranks else decoder_of
        decoder = stack.enter_context(opening(artifact, tokenizer, running, keeping))
        name, backend = alias or manifest.model.name, decoder.experts.backend
        if backend == "cuda" and manifest.settings.cpu_share:
            note("The CPU shares the misses, so greedy answers may vary. Plan with --cpu-share 0.")
        with stderr.status("Warming up"):
            worker = stack.enter_context(Worker(Generator(decoder, tokenizer)))
        if not is_artifact(source):
            stack.enter_context(remembering(decoder.experts))
        if decoder.remark:
            note(decoder.remark)
        at_once = f"{decoder.parallel} at once" if decoder.parallel > 1 else "one at a time"
        note(f"Requests run {at_once}, and may reach {decoder.context:,} tokens ({decoder.context_limit}).")
        app = make_app(
            worker,
            name=name,
            queue=queue,
            api_keys=keys,
            allowed=allowed,
            on_loopback=on_loopback,
            sampling=sampling,
            log=note if stderr.is_terminal else None,  # a pipe that nobody reads would stall the server
        )
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        ready = (
            f"Serving {name} on the {backend} back end at {url}/v1, with a page to chat on at {url}. "
            "Ctrl-C stops it."
        )
        server = Server(app, worker, lambda: note(ready))
        loss.add_done_callback(lambda _: setattr(server, "should_exit", True))
        server.run([listener])
        if loss.done():
            raise loss.result()
        if not worker.ends_within(_SILENT_SECONDS):
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # an exception could not end the model's thread
            note("Stopping after the chunk in hand. Ctrl-C again quits at once.")
        if keeping.folder:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            note(f"Saving the conversations in {keeping.folder}. Ctrl-C again quits at once.")


def _read_template(path: Path) -> str:
    source = plain_line_ends(unicode_text(read_file(path, "--chat-template file"), path))
    if "messages" not in source:
        raise InputError(f"--chat-template {path} is no chat template, since it never reads `messages`.")
    return source


def _with_template(tokenizer: "Tokenizer", source: str) -> "Tokenizer":
    """The model's own stay under other names, since they tell which tokens no user may spell."""
    own = {f"own {name}": each for name, each in tokenizer.chat_templates.items()}
    return replace(tokenizer, chat_templates={"default": source, **own})


def _api_keys(flags: list[str] | None) -> list[str]:
    """An empty one is an error, since it is most often a shell variable that was never set."""
    keys, source, between = flags or [], "--api-key", "without spaces"
    if not keys and (variable := os.environ.get(_KEY_VARIABLE)) is not None:
        keys, source, between = variable.split() or [""], _KEY_VARIABLE, "with spaces only between keys"
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise InputError(f"{source} must be one or more ASCII characters, {between}.")
    return keys


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} of {host} is in use. Give another with --port.") from error
        raise InputError(
            f"Cannot listen on {host!r}, port {port}: {error}\nCheck --host and --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
    return listener
