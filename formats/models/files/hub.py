"""`hf:ORG/NAME[:QUANT|/FILE][@REV]` as a folder: parts of files by range requests, whole ones on demand."""

import difflib
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined, unused-ignore]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.limits import MOST_HUB_NAME_CHARACTERS
from strata_compile.formats.models.bounds import printable
from strata_compile.formats.models.files.contents import gguf_models
from strata_compile.formats.models.files.folder import Folder, read_piece
from strata_compile.formats.models.files.hub_cache import HubCache, is_commit

_STEP = r"[\w+-][\w.+-]*"  # of a revision, which becomes a path in the cache and must not leave it
_SOURCE = re.compile(rf"hf:(?://)?([\w.-]+/[\w.-]+)(?:/([^@]*)|:([\w.-]+))?(?:@({_STEP}(?:/{_STEP})*))?")
_TIMEOUT_S = 30
_LOG_IN = "run `hf auth login` or set HF_TOKEN"

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9](?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_MOST_LISTED = 30


@dataclass(frozen=True)
class _HubFolder:
    repo: str
    commit: str
    prefix: str  # the folder within the repository: empty, or ending with "/"
    names: frozenset[str]

    @property
    def title(self) -> str:
        return self.repo.partition("/")[2]

    def source(self, name: str = "") -> str:
        path = f"{self.repo}/{self.prefix}{name}".rstrip("/")
        return f"hf:{path}@{self.commit}"

    def start(self, name: str, length: int) -> tuple[bytes, int]:
        cache, path = HubCache(self.repo), self.prefix + name
        if whole := cache.whole_file(self.commit, path):
            return read_piece(whole, 0, length)
        data, size = cache.load_start(self.commit, path)
        if size is None or len(data) < min(length, size):
            with _explained(self.source(name)):
                data, size = _extend(hf_hub_url(self.repo, path, revision=self.commit), data, length)
            cache.save_start(self.commit, path, data, size)
        return data, size

    def piece(self, name: str, offset: int, length: int) -> bytes | None:
        cache, path = HubCache(self.repo), self.prefix + name
        if whole := cache.whole_file(self.commit, path):
            return read_piece(whole, offset, length)[0]
        if len(saved := cache.load_piece(self.commit, path, offset)) == length:
            return saved
        url = hf_hub_url(self.repo, path, revision=self.commit)
        with _explained(self.source(name)), _request(url, offset, offset + length) as response:
            hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                return None
            data = _body(response, length)
        cache.save_piece(self.commit, path, offset, data)
        return data

    def fetch(self, name: str) -> Path:
        with _explained(self.source(name)):
            return Path(hf_hub_download(self.repo, self.prefix + name, revision=self.commit))


def locate_on_hub(source: str) -> tuple[Folder, str | None]:
    """The folder, and the file within it if the source names one."""
    if len(source) > MOST_HUB_NAME_CHARACTERS:
        raise InputError(f"{printable(source)}...: the limit is {MOST_HUB_NAME_CHARACTERS:,} characters.")
    match = _SOURCE.fullmatch(source)
    if match is None or not source.isprintable():
        raise InputError(
            f"{printable(source)}: this is not of the form hf:ORG/NAME[/FILE][@REV].\n"
            "A quantisation follows the name, as in hf:ORG/NAME:Q4_K_M."
        )
    repo, path, revision = match[1], (match[2] or "").strip("/"), match[4] or "main"
    commit, paths = _list(source, repo, revision)
    if match[3]:
        path = quantised_file(_HubFolder(repo, commit, "", frozenset(paths)), match[3], source)

    directory, name = path, None
    if path in paths:
        directory, _, name = path.rpartition("/")
    prefix = f"{directory}/" if directory else ""
    names = frozenset(other.removeprefix(prefix) for other in paths if other.startswith(prefix))
    if path and not names:
        near = difflib.get_close_matches(path, paths)
        advice = (
            f"Did you mean {' or '.join(near)}?" if near else f"Name hf:{repo} alone to see what it holds."
        )
        raise InputError(f"{source}: the repository has no file or folder {path}.\n{advice}")
    return _HubFolder(repo, commit, prefix, names), name


class _UnreachableError(StrataError):
    """No answer came, as opposed to a refusal."""


def _list(source: str, repo: str, revision: str) -> tuple[str, set[str]]:
    """The revision's commit and its files; without the hub, those that are cached."""
    cache = HubCache(repo)
    try:
        with _explained(source):
            info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_S)
    except _UnreachableError:
        commit = cache.commit_of(revision)
        if commit is None or not (paths := cache.paths(commit)):
            raise
        return commit, paths
    if not is_commit(commit := info.sha or revision):
        raise StrataError(
            f"{source}: {constants.ENDPOINT} does not name the revision's commit.\nCheck HF_ENDPOINT."
        )
    cache.save_commit(revision, commit)
    return commit, {sibling.rfilename for sibling in info.siblings or ()}


def _extend(url: str, known: bytes, length: int) -> tuple[bytes, int]:
    """A file's first `length` bytes, of which `known` need no second request; and its size."""
    with _request(url, len(known), length) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and not known:  # it is empty
            return b"", 0
        hf_raise_for_status(response)
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            size = int(response.headers["Content-Range"].rpartition("/")[2])
            return known + _body(response, length - len(known)), size
        return _body(response, length), int(response.headers["Content-Length"])


def _request(url: str, start: int, end: int) -> AbstractContextManager[Any]:
    # With compression, ranges and sizes would be those of the compressed bytes.
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    return http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT_S, max_retries=2)


def _body(response: Any, most_bytes: int) -> bytes:
    """Some mirrors ignore ranges, and send the whole file unless we hang up."""
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) > most_bytes:
            break
    del data[most_bytes:]
    return bytes(data)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    """Turns what huggingface_hub raises into errors that say what to do."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{source}: the repository is gated.\nAccept its terms on the hub, then {_LOG_IN}."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{source}: the hub has no such repository.\nCheck the name. If it is private, {_LOG_IN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{source}: the repository has no such revision.\nCheck what follows the @."
        ) from error
    except errors.HFValidationError as error:
        raise InputError(f"{source}: this is not a valid repository name.\n{error}") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        answer = f"{source}: {constants.ENDPOINT} answered with HTTP status {status}."
        if status in (401, 403, 404):
            raise InputError(f"{answer}\nCheck the name. If it is private or gated, {_LOG_IN}.") from error
        raise StrataError(f"{answer}\nTry again later.") from error
    except Exception as error:  # versions 1 and 2 use different HTTP libraries, with unrelated exceptions
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else str(error).split("\n")[0].rstrip(".")
        raise _UnreachableError(
            f"{source}: not cached, and the request to {constants.ENDPOINT} failed: {cause}.\n"
            "Check the connection and the free disk space, or name a local copy of the model."
        ) from error


def quantised_file(repository: Folder, quant: str, source: str) -> str:
    """Which GGUF of a repository a quantisation's name, such as Q4_K_M, stands for.

    The first, if it is split. Case does not matter, and Q4_K_XL also finds UD-Q4_K_XL.
    """
    quants, wanted = {name: _quant_of(name) for name in sorted(gguf_models(repository))}, quant.upper()
    if not quants:
        raise InputError(f"{source}: the repository has no GGUF.\nLeave out :{quant}, or name another.")
    found = [name for name in quants if quants[name] == wanted]
    found = found or [name for name in quants if quants[name] in (f"UD-{wanted}", f"{wanted}_MOE")]
    if len(found) == 1:
        return found[0]
    if found:
        lines = [printable(repository.source(name)) for name in found[:_MOST_LISTED]]
        raise InputError("\n  ".join([f"{source}: {len(found)} models are in {wanted}. Name one:", *lines]))
    others = sorted({printable(its or f"the file {name}") for name, its in quants.items()})
    more = f" and {len(others) - _MOST_LISTED} more" if len(others) > _MOST_LISTED else ""
    raise InputError(
        f"{source}: the repository has no GGUF in {wanted}.\nIt has {', '.join(others[:_MOST_LISTED])}{more}."
    )


def _quant_of(path: str) -> str | None:
    """The last that it names, since a model's own name may have one too."""
    return next(reversed(_QUANT.findall(path.upper())), None)
