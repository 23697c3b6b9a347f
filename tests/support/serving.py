"""A server on loopback, in a thread, with OpenAI's client."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from strata_compile.engine.serving.access import Allowed
from strata_compile.engine.serving.app import make_app
from strata_compile.engine.serving.server import Server
from strata_compile.engine.serving.worker import Worker
from support.answers import CHAT, QUESTION

KEY, PATIENCE = "a-key", 120
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}


class Served:
    def __init__(self, server, port):
        self.server, self.port = server, port
        self.url = url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, headers=HEADERS, timeout=PATIENCE, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE, http_client=direct
        )

    def chat(self, messages=CHAT, **options):
        options = {"model": "any", "temperature": 0, "max_tokens": 8, **options}
        return self.client.chat.completions.create(messages=messages, **options)

    def text(self, prompt=QUESTION, **options):
        options = {"model": "any", "temperature": 0, "max_tokens": 8, **options}
        return self.client.completions.create(prompt=prompt, **options)

    def asking(self, **body):
        """A connection whose request is under way. Closing it is leaving."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request("POST", "/v1/completions", json.dumps({"temperature": 0, **body}), HEADERS)
        return closing(connection)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return next(each.value for each in samples if (each.name, each.labels) == (f"strata_{name}", labels))

    def count(self, outcome):
        return self.metric("requests_total", outcome=outcome)

    def wait_until_idle(self):
        until(lambda: not self.metric("requests_waiting") and not self.metric("requests_running"))


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, queue=16, api_keys=(KEY, "other-key"), hosts=(), origins=(), parallel=3, **options):
    ready = threading.Event()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        model.generator(parallel) as generator,
        Worker(generator) as worker,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        allowed = Allowed.from_flags(hosts, origins)
        app = make_app(
            worker,
            name="org/tiny",
            queue=queue,
            api_keys=api_keys,
            allowed=allowed,
            on_loopback=True,
            **options,
        )
        served = Served(Server(app, worker, ready.set), listener.getsockname()[1])
        thread = threading.Thread(target=served.server.run, args=([listener],))
        thread.start()
        try:
            assert ready.wait(PATIENCE)
            with served.http, served.client:
                yield served
        finally:
            served.server.should_exit = True
            thread.join()
