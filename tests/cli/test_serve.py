import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from strata_compile.cli import serve
from strata_compile.formats.errors import StrataError
from support.artifacts import build_for
from support.command import run

MAIN = "from strata_compile.cli.main import main; main()"


@pytest.fixture
def artifact(small, monkeypatch):
    """Its model has nothing but experts, so whatever else is refused was found before loading."""
    monkeypatch.delenv("STRATA_API_KEY", raising=False)
    return small.artifact(8)


@pytest.fixture(scope="module")
def whole(talker):
    return talker.artifact(6, context=4096)


@pytest.fixture(scope="module")
def without_family(tmp_path_factory):
    torch = pytest.importorskip("torch")
    from support.tiny_models import save_tiny

    folder = tmp_path_factory.mktemp("serve")
    return build_for(save_tiny("deepseek_v3", folder / "model", dtype=torch.float32), folder / "artifact", 16)


def port_of(server):
    return next(int(found[1]) for line in server.stderr if (found := re.search(r":(\d+)/v1", line)))


def test_a_busy_port_is_refused(artifact):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        outcome = run("serve", artifact, "--port", port)
    assert outcome.status == 2
    assert outcome.stderr == f"error: Port {port} of 127.0.0.1 is in use. Give another with --port.\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--backend", "gpu"], "cuda or cpu"),
        (["--api-key", ""], "--api-key must be"),
        (["--api-key", "clé"], "--api-key must be"),
        (["--api-key", "k", "--api-key", "a b"], "--api-key must be"),
        (["--context", "0"], "--context is 0"),
        (["--context", "long"], "--context is long"),
        (["--kv-type", "q5"], "no KV type"),
        (["--parallel", "9"], "--parallel"),
        (["--conversations-ram", "much"], "--conversations-ram: 'much' is not"),
        (["--conversations-dir", ""], "--conversations-dir is ''"),
        (["--conversations-disk", "1GiB"], "--conversations-dir"),
        (["--allow-host", "http://proxy.test"], "--allow-host is"),
        (["--allow-origin", "chat.test"], "--allow-origin is"),
        (["--chat-template", "absent.jinja"], "absent.jinja: cannot read the --chat-template file"),
        (["--presence-penalty", "3"], "presence-penalty is 3"),
        (["--host", "a" * 64], "Cannot listen on"),  # too long for a name, so nothing is looked up
    ],
)
def test_bad_flags_are_refused(artifact, flags, cause):
    outcome = run("serve", artifact, "--port", 0, *flags)
    assert outcome.status == 2 and cause in outcome.stderr


@pytest.mark.parametrize(
    ("address", "flags", "warns"),
    [
        ("0.0.0.0", [], True),
        ("0.0.0.0", ["--api-key", "k"], False),
        ("127.0.0.1", [], False),
        ("::1", [], False),
    ],
)
def test_an_open_address_without_a_key_gets_a_warning(artifact, monkeypatch, address, flags, warns):
    class Unbound(socket.socket):
        def getsockname(self):
            return address, 8000

    monkeypatch.setattr(serve, "_listen", lambda *_: Unbound())
    monkeypatch.setattr(serve, "tokenizer_of", lambda _: sys.exit(3))  # it need go no further
    assert (
        "warning: Anyone who can reach" in run("serve", artifact, "--host", address, *flags).stderr
    ) == warns


def test_without_fastapi_the_error_names_the_extra(artifact, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("strata_compile.engine.serving")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    outcome = run("serve", artifact, "--port", 0)
    assert outcome.status == 1 and "serve extra), but fastapi is not installed" in outcome.stderr


@pytest.mark.torch
@pytest.mark.parametrize(
    ("arguments", "compiled"),
    [
        (["serve", "--port", 0], True),
        (["serve", "--port", 0, "--compile"], True),
        (["serve", "--port", 0, "--no-compile"], False),
        (["generate", "--prompt", "Why?"], False),
        (["generate", "--prompt", "Why?", "--compile"], True),
    ],
)
def test_only_serve_compiles_by_default_and_a_failure_frees_the_experts(
    without_family, monkeypatch, arguments, compiled
):
    asked = []

    def fail(stepper):
        asked.append(stepper._lm.routed_experts)
        raise StrataError("Cannot compile.")

    def stop(*_arguments):
        raise StrataError("Not compiled.")

    monkeypatch.setattr("strata_compile.integrations.generation.decoder._COMPILED_DEVICES", ("cpu",))
    monkeypatch.setattr("strata_compile.integrations.generation.stepper.Stepper.compile", fail)
    monkeypatch.setattr("strata_compile.engine.generator.Generator", stop)
    outcome = run(*arguments, without_family, "--backend", "cpu")
    assert outcome.status == 1
    assert outcome.stderr.endswith(f"\nerror: {'Cannot compile' if compiled else 'Not compiled'}.\n")
    for experts in asked:
        with pytest.raises(StrataError, match="closed"):
            experts.check()


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
@pytest.mark.parametrize("name", ["whole", pytest.param("without_family", marks=pytest.mark.torch)])
def test_it_answers_as_generate_does_until_ctrl_c(request, name):
    whole, falls_back = request.getfixturevalue(name), name != "whole"
    program = MAIN if falls_back else f"import sys; sys.modules.update(torch=None, transformers=None); {MAIN}"
    wanted = run("generate", whole, "--backend", "cpu", "--max-tokens", 8, "--prompt", "Why?").stdout
    command = [sys.executable, "-c", program, "serve", whole, "--backend", "cpu", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "STRATA_API_KEY": "j k"}, **pipes) as server:
        try:
            assert not falls_back or "in transformers, which is slower" in server.stderr.readline()
            at_once = "one at a time" if falls_back else "4 at once"
            assert re.search(f"{at_once}, and may reach 4,096 tokens", server.stderr.readline())
            line = server.stderr.readline()
            found = re.fullmatch(
                r"Serving .* at ((http://127\.0\.0\.1:\d+)/v1), .* \2\. Ctrl-C stops it\.\n", line
            )
            assert found, line
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=found[1], api_key="k", max_retries=0, http_client=direct) as client:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
                asked = {"model": "any", "messages": [{"role": "user", "content": "Why?"}], "temperature": 0}
                answer = client.chat.completions.create(max_tokens=8, **asked)
                assert answer.choices[0].message.content + "\n" == wanted
                stream = client.chat.completions.create(stream=True, **asked)
                server.send_signal(signal.SIGINT)
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(stream)
            assert (server.communicate(timeout=120), server.returncode) == (("", ""), 0)
        finally:
            server.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_the_alias_the_template_and_the_sampling_reach_the_server(talker, tmp_path, monkeypatch):
    from fastapi.testclient import TestClient

    from strata_compile.engine.serving.server import Server

    def ask(server, _sockets):
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8}
        answers.append(
            TestClient(server.config.app, "http://localhost").post("/v1/chat/completions", json=body).json()
        )
        server._worker.stop()

    answers, template = [], tmp_path / "template.jinja"
    template.write_text("Q: {{ messages[0].content }}", encoding="utf-8-sig")
    monkeypatch.setattr(Server, "run", ask)
    monkeypatch.delenv("STRATA_API_KEY", raising=False)
    flags = "--alias", "tide", "--chat-template", template, "--temperature", 0, "--repetition-penalty", 1.5
    outcome = run("serve", talker.artifact(6), "--port", 0, "--backend", "cpu", *flags)
    assert outcome.status == 0, outcome.stderr
    said = answers[0]["choices"][0]["message"]["content"]
    assert (answers[0]["model"], said) == ("tide", talker.text("Q: a", repetition_penalty=1.5))


def test_ctrl_c_answers_a_client_that_is_midway_through_its_body(whole):
    command = [sys.executable, "-c", MAIN, "serve", whole, "--backend", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = port_of(server)
            with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as client:
                headers = {
                    "Content-Type": "application/json",
                    "Content-Length": "99",
                    "Expect": "100-continue",
                }
                client.request("POST", "/v1/completions", headers=headers)
                assert client.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"  # it waits for the body
                server.send_signal(signal.SIGINT)
                answer = client.getresponse()
                assert answer.status == 503 and b"shutting_down" in answer.read()
            assert "Traceback" not in server.communicate(timeout=120)[1]
            assert server.returncode == 0
        finally:
            server.kill()


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_conversations_outlast_a_restart_for_their_own_key(whole, tmp_path):
    command = [
        sys.executable,
        "-c",
        MAIN,
        "serve",
        whole,
        "--backend",
        "cpu",
        "--port",
        "0",
        "--context",
        "1k",
    ]
    command += ["--api-key", "first-key", "--api-key", "second-key", "--conversations-dir", tmp_path / "kept"]
    cached, texts = [], set()
    for keys in (["first-key"], ["second-key", "first-key"]):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = f"http://127.0.0.1:{port_of(server)}/v1"
                for key in keys:
                    direct = openai.DefaultHttpxClient(trust_env=False)
                    with openai.OpenAI(base_url=url, api_key=key, http_client=direct) as client:
                        assert client.models.list().data[0].max_model_len == 1024
                        chat = [{"role": "user", "content": "Why? " * 30}]
                        reply = client.chat.completions.create(
                            model="", messages=chat, temperature=0, max_tokens=8
                        )
                    cached.append(reply.usage.prompt_tokens_details.cached_tokens)
                    texts.add(reply.choices[0].message.content)
                server.send_signal(signal.SIGINT)
                assert "Saving the conversations" in server.communicate(timeout=120)[1]
                assert server.returncode == 0
            finally:
                server.kill()
    assert (cached, len(texts)) == ([0, 0, reply.usage.prompt_tokens - 1], 1)


@pytest.mark.torch
@pytest.mark.parametrize(
    "flags", [["--context", "8k"], ["--kv-type", "q8_0"], ["--conversations-dir", "kept"]]
)
def test_what_transformers_cannot_do_is_refused(without_family, flags):
    outcome = run("serve", without_family, "--port", 0, "--backend", "cpu", *flags)
    assert outcome.status == 2 and flags[0] in outcome.stderr


STUCK = """
import sys, time
from strata_compile.engine.scheduler import Scheduler
Scheduler.step = lambda *_, **__: (print("reading", file=sys.stderr, flush=True), time.sleep(600))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_a_second_ctrl_c_does_not_wait_for_a_long_chunk(whole, monkeypatch):
    monkeypatch.delenv("STRATA_API_KEY", raising=False)
    command = [sys.executable, "-c", STUCK + MAIN, "serve", whole, "--backend", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = port_of(server)
            with closing(HTTPConnection("127.0.0.1", port)) as client:
                client.request(
                    "POST", "/v1/completions", '{"prompt": "a"}', {"Content-Type": "application/json"}
                )
                assert server.stderr.readline() == "reading\n"
                server.send_signal(signal.SIGINT)
                assert client.getresponse().status == 503
            assert "Ctrl-C again quits" in server.stderr.readline()
            server.send_signal(signal.SIGINT)
            assert server.wait(120) == -signal.SIGINT
        finally:
            server.kill()
