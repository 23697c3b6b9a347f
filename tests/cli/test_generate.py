import io
import json
import os
import re
import subprocess
import sys

import pytest

from support.artifacts import build_for
from support.command import run

MAIN = "from strata_compile.cli.main import main; main()"
QUESTION = "Why are there tides?"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Half of the experts are resident, and the checkpoint asks for sampling."""
    torch = pytest.importorskip("torch")
    from support.tiny_models import plain, save_tiny, tiny_tokenizer

    folder = tmp_path_factory.mktemp("generate")
    checkpoint = save_tiny("qwen3_moe", folder / "model", dtype=torch.float32)
    reference, tokenizer = plain(checkpoint), tiny_tokenizer()
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "eos_token_id": 2}
    (checkpoint / "generation_config.json").write_text(json.dumps(settings))

    def answer(text):
        ids = torch.tensor([tokenizer.encode(text)])
        new = reference.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    return build_for(checkpoint, folder / "artifact", 16, context=64), answer


def generate(built, *flags):
    return run("generate", built[0], "--backend", "cpu", "--max-tokens", 8, *flags)


@pytest.mark.torch
def test_stdout_is_the_greedy_answer_and_stderr_one_line(built):
    outcome = generate(built, "--prompt", QUESTION)
    chat = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    assert (outcome.status, outcome.stdout) == (0, built[1](chat) + "\n")
    rate = r"[\d,.]+ tokens/s"
    closing = rf"prompt: \d+ tokens, {rate}; answer: 8 tokens, {rate}, miss rate \d\d\.\d%; .* --max-tokens\n"
    assert re.fullmatch(f"cpu back end; {closing}", outcome.stderr)


@pytest.mark.torch
def test_a_raw_prompt_from_a_file_or_stdin(built, tmp_path, monkeypatch):
    saved = f"{QUESTION}\r\n".encode("utf-16")
    (tmp_path / "prompt.txt").write_bytes(saved)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
    for flags in (["--prompt-file", tmp_path / "prompt.txt"], []):
        assert generate(built, "--raw", *flags).stdout == built[1](QUESTION) + "\n"


@pytest.mark.torch
def test_a_seed_repeats_a_sample(built):
    first, again, other = (
        json.loads(generate(built, "--prompt", QUESTION, "--top-k", 50, "--seed", seed, "--json").stdout)
        for seed in (1, 1, 2)
    )
    assert first["tokens"] == again["tokens"] != other["tokens"]


@pytest.mark.torch
def test_the_miss_rate_leaves_out_the_prompt(built):
    """One step routes 2 experts in each of 4 layers."""
    flags = "--prompt", QUESTION, "--json", "--max-tokens"
    assert json.loads(generate(built, *flags, 1).stdout)["miss_rate"] is None
    assert json.loads(generate(built, *flags, 2).stdout)["miss_rate"] * 8 in range(9)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", QUESTION * 20], "context of 64"),
        (["--prompt", ""], "empty"),
        (["--prompt", "\udcff"], "not text"),
        (["--prompt", "a", "--prompt-file", "b"], "one of them"),
        (["--prompt-file", "nowhere.txt"], "nowhere.txt"),
        (["--prompt", "a", "--raw", "--system", "b"], "--system"),
        (["--prompt", "a", "--top-p", "90"], "top-p is 90"),
    ],
)
def test_bad_input_is_named(built, flags, message):
    outcome = generate(built, *flags)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert message in outcome.stderr


@pytest.mark.torch
def test_a_closed_pipe_ends_quietly(built):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", MAIN, "generate", built[0], "--backend", "cpu", "--prompt", QUESTION]
    with os.fdopen(writer, "wb") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (1, b"")


def test_without_torch_the_extra_is_named(small, tmp_path):
    (tmp_path / "a.txt").write_text(QUESTION)
    hidden = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {MAIN}"]
    for arguments in (
        ["generate", small.artifact(), "--prompt", QUESTION],
        ["profile", "record", small.path, "--text", tmp_path / "a.txt", "-o", tmp_path / "a.csv"],
    ):
        result = subprocess.run([*hidden, *arguments], capture_output=True, text=True, check=False)
        assert result.returncode == 1
        assert "(the torch extra)" in result.stderr


@pytest.mark.torch
def test_ctrl_c_keeps_the_answer_so_far(built, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("strata_compile.integrations.generation.stepper.Stepper.step", interrupt)
    outcome = generate(built, "--raw", "--prompt", QUESTION)
    assert (outcome.status, outcome.stderr.strip()) == (1, "error: interrupted.")
    assert built[1](QUESTION).startswith(outcome.stdout)
