"""The page at /, in Chromium, against a server on loopback whose model recites."""

import re
import shutil
import socket
import threading
import time
from contextlib import closing, contextmanager

import httpx
import pytest

from strata_compile.engine.generator import Generator
from strata_compile.engine.opening import open_model
from strata_compile.engine.serving.access import Allowed
from strata_compile.engine.serving.app import make_app
from strata_compile.engine.serving.server import Server
from strata_compile.engine.serving.worker import Worker
from strata_compile.formats.tokenizer import open_tokenizer
from support.artifacts import build_for
from support.fake_nvml import FakeCard, install_nvml
from support.reciter import write_reciter
from support.scheduling import scheduler_of

pytestmark = pytest.mark.browser

KEY, CONTEXT, PATIENCE = "a-key", 512, 60
THOUGHT = "They ask about the sea."
TIDES = """\
## Tides

The **Moon** pulls on the oceans, as [NOAA](https://example.com/tides) explains.

1. Water bulges
   - towards it
2. Earth turns

| body | share |
|---|--:|
| Sun | 31% |

```python
period_h = 12.42
```"""
HOSTILE = """\
<script>document.title = 'run'</script><img src=/seen onerror="document.title = 1">
[a](javascript:alert(1)) [b](data:text/html,x) [c](/health) <a href="/x">d</a> &lt;"""
ANSWERS = {
    "?": ["<think>", THOUGHT, "</think>", TIDES],
    "!": [HOSTILE, "\n\n![picture](http://127.0.0.1/p.png)"],
    "+": "On and ever on",
    ".": "Very well.",
}


def expect(subject):
    from playwright import sync_api  # late, since other runs collect this file without it

    sync_api.expect.set_options(timeout=PATIENCE * 1000)
    return sync_api.expect(subject)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    path = write_reciter(folder, ANSWERS, endless="+")
    artifact = build_for(path, folder / "artifact", 6, context=CONTEXT, cpu_share=0.0)
    with open_model(artifact, backend="cpu") as lm:
        yield lm, open_tokenizer(str(path))


@contextmanager
def serving(model, api_keys=()):
    (lm, tokenizer), ready = model, threading.Event()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(scheduler_of(lm)) as scheduler,
        Worker(Generator(scheduler, tokenizer)) as worker,
    ):
        app = make_app(
            worker, name="org/tiny", queue=4, api_keys=api_keys, allowed=Allowed(), on_loopback=True
        )
        server, url = Server(app, worker, ready.set), f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            assert ready.wait(PATIENCE)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def held(model, after):
    """The model's thread stands still after that many passes, until the block ends."""
    lm, passes, release = model[0], threading.Semaphore(after), threading.Event()
    step = lm._step

    def held_step(*arguments, **options):
        assert passes.acquire(blocking=False) or release.wait(PATIENCE)
        return step(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lm, "_step", held_step)
        try:
            yield
        finally:
            release.set()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "run these with `make test-browser`"
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=chromium)) as it:
        yield it


@pytest.fixture
def blank(browser):
    with closing(browser.new_context()) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert not faults


@pytest.fixture
def page(blank, model):
    with serving(model) as url:
        blank.goto(url)
        yield blank


def send(page, text):
    """Gives the request's messages."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json["messages"]


def ask(page, text):
    messages = send(page, text)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return messages


def test_an_answer_is_rendered_with_its_reasoning_folded_and_goes_into_the_next_turn(page):
    ask(page, "Why are there tides?")
    answer, reasoning = page.locator(".answer"), page.locator(".reasoning")
    expect(answer.locator("h2, strong, ol ul li, td, pre")).to_have_text(
        ["Tides", "Moon", "towards it", "Sun", "31%", "period_h = 12.42"]
    )
    expect(answer.get_by_role("link", name="NOAA")).to_have_attribute("href", "https://example.com/tides")
    expect(reasoning).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(reasoning).to_be_visible()
    expect(reasoning).to_have_text(THOUGHT)
    assert ask(page, "Thanks.") == [
        {"role": "user", "content": "Why are there tides?"},
        {"role": "assistant", "content": TIDES, "reasoning_content": THOUGHT},
        {"role": "user", "content": "Thanks."},
    ]
    expect(answer.last).to_have_text("Very well.")
    page.get_by_role("button", name="New chat").click()
    assert ask(page, "Again.") == [{"role": "user", "content": "Again."}]
    expect(page.locator("article")).to_have_count(2)


def test_hostile_text_stays_text_and_fetches_nothing(page):
    fetched = set()
    page.on("request", lambda request: fetched.add(request.url.removeprefix(page.url)))
    ask(page, "<b>Do</b> your worst!")
    assert page.locator(".user").inner_text() == "<b>Do</b> your worst!"
    assert page.locator(".answer p").all_inner_texts() == [HOSTILE, "picture"]
    tags = page.locator(".answer *").evaluate_all("all => all.map(each => each.localName)")
    assert set(tags) == {"p", "span", "br", "a"}
    expect(page.locator(".answer a")).to_have_attribute("href", "http://127.0.0.1/p.png")
    expect(page).to_have_title("org/tiny")
    assert fetched <= {"v1/chat/completions", "page/figures"}
    with pytest.raises(Exception, match="TrustedHTML"):  # the policy is in force
        page.evaluate("document.body.innerHTML = '<b>markup</b>'")


@pytest.mark.parametrize("how", ["button", "escape"])
def test_text_and_figures_come_while_the_model_is_busy_and_stop_ends_the_request(page, model, how):
    with held(model, after=4):
        send(page, "Go on +")
        expect(page.locator(".answer")).to_contain_text("On and ever on")
        expect(page.locator("#activity")).to_have_text("1 running, 0 waiting")
        expect(page.locator("#speed")).to_have_text(re.compile(r"^[\d.]+$"))
        page.get_by_role("button", name="Stop").click() if how == "button" else page.keyboard.press("Escape")
        expect(page.locator(".ending")).to_contain_text("Stopped")
        expect(page.get_by_label("Message")).to_be_focused()
        deadline = time.monotonic() + PATIENCE
        while 'outcome="abandoned"} 1.0' not in httpx.get(f"{page.url}metrics", trust_env=False).text:
            assert time.monotonic() < deadline
    assert ask(page, "Enough.")[1]["content"].startswith("On and ever on")
    expect(page.locator(".answer").last).to_have_text("Very well.")


def test_the_figures_are_the_servers_and_fit_a_phone(blank, model, monkeypatch):
    cards = FakeCard(in_use_mib=6144), FakeCard(memory_mib=None), FakeCard("Tesla P40", in_use_mib=512)
    install_nvml(monkeypatch, *cards)
    blank.set_viewport_size({"width": 360, "height": 640})
    with serving(model) as url:
        blank.goto(url)
        ask(blank, "Why?")
        metrics = httpx.get(f"{url}metrics", trust_env=False).text
        hit_rate = float(re.search(r"^strata_expert_hit_rate (.*)", metrics, re.M)[1])
        expect(blank.locator("#hits")).to_have_text(re.compile(r"\d%"))
        assert float(blank.locator("#hits").inner_text()[:-1]) == pytest.approx(100 * hit_rate, abs=0.051)
        expect(blank.locator("#memory dt")).to_have_text(
            ["0: NVIDIA GeForce RTX 3090", "2: Tesla P40", "RAM"]
        )
        expect(blank.locator("#memory dd")).to_contain_text(["6.0 of 24.0 GiB", "0.5 of 24.0 GiB", "GiB"])
        for part in ("html", "main", "footer"):
            assert blank.locator(part).evaluate("node => node.scrollWidth") <= 360
        expect(blank.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_the_key_is_asked_for_and_kept_for_the_tab(blank, model):
    with serving(model, [KEY]) as url:
        assert httpx.get(f"{url}page/figures", trust_env=False).status_code == 401
        assert httpx.get(f"{url}page/routes.py", trust_env=False).status_code == 404
        blank.goto(url)
        expect(blank.get_by_text("This server needs an API key.")).to_be_visible()
        assert "org/tiny" not in blank.content()
        for key, words in {"wrong": "refused that API key", "clé": "only ASCII", KEY: "org/tiny"}.items():
            blank.locator("#key").fill(key)
            blank.keyboard.press("Enter")
            expect(blank.get_by_text(words)).to_be_visible()
        blank.reload()
        ask(blank, "Hello.")
        expect(blank.locator(".answer")).to_have_text("Very well.")
        expect(blank.locator("#key")).to_be_hidden()


def test_errors_come_in_words_and_the_question_is_not_lost(blank, model):
    with serving(model) as url:
        blank.goto(url)
        ask(blank, "x" * CONTEXT)
        expect(blank.get_by_role("alert")).to_contain_text("tokens")
        expect(blank.get_by_label("Message")).to_have_value("x" * CONTEXT)
        assert len(ask(blank, "Go on +")) == 1
        expect(blank.locator(".ending")).to_contain_text("cut off")
        expect(blank.get_by_role("alert")).to_be_hidden()
        blank.get_by_role("button", name="New chat").click()
    ask(blank, "Still there?")
    expect(blank.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(blank.get_by_label("Message")).to_have_value("Still there?")


# Gives the markup, without the spans of lines and the attributes that all links have, and how many
# characters were put into the tree on the way.
RENDER = """async ([text, step]) => {
    const { Markdown } = await import("./page/markdown.js");
    const view = new Markdown(document.createElement("div")), observer = new MutationObserver(() => {});
    observer.observe(view.root, { childList: true, subtree: true });
    let written = 0;
    for (let at = 0; at < text.length; at += step) {
        view.add(text.slice(at, at + step));
        for (const each of observer.takeRecords()) written += each.addedNodes[0]?.textContent.length ?? 0;
    }
    view.end();
    return [view.root.innerHTML.replace(/<\\/?span>| (title|target|rel)="[^"]*"| class=""/g, ""), written];
}"""
MARKDOWN = {
    "a\nb\r\n\r\nc": "<p>a<br>b</p><p>c</p>",
    "# a #\n###### b\n#c": "<h1>a</h1><h6>b</h6><p>#c</p>",
    "*a* __b__ ~~c~~": "<p><em>a</em> <strong>b</strong> <del>c</del></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "**a *b* `*c*`:** d": "<p><strong>a <em>b</em> <code>*c*</code>:</strong> d</p>",
    r"a_b_c 2*3*4 a * b \*c\* **d ~5": "<p>a_b_c 2*3*4 a * b *c* **d ~5</p>",
    "`` a`b `` and `c": "<p><code>a`b</code> and `c</p>",
    "```c\n\t# <a>\n\n```\nb": "<pre><code>\t# &lt;a&gt;\n\n</code></pre><p>b</p>",
    "````\n```\n*open": "<pre><code>```\n*open\n</code></pre>",
    "3. a\n  - b\n\n4. c\n- d": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
        "<ul><li><p>d</p></li></ul>"
    ),
    "- a\n  ```\n   b\n  ```\nc": "<ul><li><p>a</p><pre><code> b\n</code></pre></li></ul><p>c</p>",
    "> a\n>> b\n\n* * *": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "a\n|b|c|\n|:-:|-|\n|`d\\|e`||\nf": (
        '<p>a</p><div class="table"><table><thead><tr><th class="center">b</th><th>c</th></tr></thead>'
        '<tbody><tr><td class="center"><code>d|e</code></td><td></td></tr></tbody></table></div><p>f</p>'
    ),
    "a|b\n-|-c": "<p>a|b<br>-|-c</p>",
    '[*a*](http://localhost/b_(c) "d")': '<p><a href="http://localhost/b_(c)"><em>a</em></a></p>',
    "(http://localhost/a_b).": '<p>(<a href="http://localhost/a_b">http://localhost/a_b</a>).</p>',
    "[a](JaVaScRiPt:b) [c](//d) [e](file:///f)": "<p>[a](JaVaScRiPt:b) [c](//d) [e](file:///f)</p>",
}


def test_markdown_is_the_same_however_it_is_cut(page):
    for text, markup in MARKDOWN.items():
        for step in (1, 3, len(text)):
            assert page.evaluate(RENDER, [text, step])[0] == markup, (text, step)


def test_the_work_for_a_long_answer_grows_with_its_length_and_its_depth_is_bounded(page):
    shapes = [
        ("", "a *b* c\n"),
        ("```\n", "code\n"),
        ("", "- item\n"),
        ("a|b\n-|-\n", "c|d\n"),
        ("", "*a* [b "),
    ]
    for head, unit in shapes:
        short, long = (page.evaluate(RENDER, [head + unit * count, 16])[1] for count in (1000, 4000))
        assert long < 5 * short, unit  # and 16 times if each token drew it all again
    for text in ("> " * 5000, "- " * 5000 + "a", "*a " * 5000 + "b* " * 5000):
        markup, _ = page.evaluate(RENDER, [text, len(text)])
        assert 0 < len(re.findall("<(blockquote|li|em)>", markup)) <= 16
