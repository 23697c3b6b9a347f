"""A Hugging Face hub on loopback with one repository, which counts the bytes that it serves."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPO = "org/tiny"
COMMIT = "c0ffee" + "0" * 34

_INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        """Serves the files under `folder` as the repository."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.served_bytes: Counter[str] = Counter()
        self.requests = 0
        self.token: str | None = None  # when set, the repository is gated
        self.honours_ranges = True
        self.hangs_up = False


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        if self.server.hangs_up:
            return
        self.server.requests += 1
        path = unquote(urlsplit(self.path).path)
        match = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if match is None or match[1] != REPO:
            self._reply(404, {"X-Error-Code": "RepoNotFound"})
        elif match[2] not in (None, "main", "v1", COMMIT):
            self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif match.re is _INFO:
            self._info()
        elif self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            self._reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._file(match[3])

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: object) -> None:
        """Keeps requests out of the tests' output."""

    def _info(self) -> None:
        folder = self.server.folder
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        info = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
        self._reply(200, {}, json.dumps(info).encode())

    def _file(self, name: str) -> None:
        data = (self.server.folder / name).read_bytes()
        status, headers = 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if wanted and self.server.honours_ranges:
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = (206 if first <= last else 416), data[first : last + 1]
        if self.command == "GET":
            self.server.served_bytes[name] += len(data)
        self._reply(status, headers, data)

    def _reply(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a reader hangs up once it has the header
                self.wfile.write(body)


@contextmanager
def serving(folder, caches, monkeypatch):
    """With empty caches. huggingface_hub reads its environment once, hence the patches."""
    folder.mkdir(exist_ok=True)
    with MockHub(folder) as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(caches / "hub"),
            "HF_ASSETS_CACHE": str(caches / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
