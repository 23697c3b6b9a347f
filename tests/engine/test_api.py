"""`strata_compile.engine` as a program uses it."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from strata_compile import engine
from strata_compile.runtime import InputError, StrataError
from support.answers import CHAT, CHAT_TEXT, QUESTION, Talker
from support.artifacts import build_for
from support.family_models import (
    ARCHITECTURES,
    BY_SIGMOID,
    EXPERTS,
    HIDDEN,
    LAYERS,
    model_tensors,
    write_model,
)
from support.stand_in.machines import devices_like_the_card_at_hand

ALL = LAYERS * EXPERTS


@pytest.fixture(scope="module")
def model(talker):
    with engine.load(talker.artifact(6), backend="cpu") as loaded:
        yield loaded


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *BY_SIGMOID, "gemma4", "deepseek2"])
def test_every_family_answers_as_its_graph_does(tmp_path, architecture):
    talker = Talker(tmp_path, architecture)
    with engine.load(talker.artifact(), backend="cpu") as model:
        assert model.generate(QUESTION, max_tokens=8).text == talker.text(CHAT_TEXT)


def test_text_messages_and_ids_are_one_prompt(talker, model):
    ids, wanted = model.encode(CHAT_TEXT), talker.tokens(CHAT_TEXT)
    answers = [model.generate(prompt, max_tokens=8) for prompt in (QUESTION, CHAT, ids, np.array(ids))]
    assert [(each.tokens, each.ending, each.prompt_tokens) for each in answers] == [
        (wanted, "length", len(ids))
    ] * 4
    assert (answers[-1].reused_tokens, answers[-1].backend, model.context) == (len(ids) - 1, "cpu", 128)
    assert (model.decode(ids), model.decode(wanted)) == (CHAT_TEXT, answers[0].text)
    assert len(set(wanted)) > 4


def test_a_stream_gives_the_answer_up_to_a_stop_string(talker, model):
    wanted = talker.text(CHAT_TEXT)
    for stop in (wanted[4:6], ["never", wanted[4:6]]):
        pieces = list(model.stream(QUESTION, stop=stop))
        assert "".join(piece.text for piece in pieces) == wanted.partition(wanted[4:6])[0]
        assert [piece.ending for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]


def test_a_stream_that_another_answer_has_overtaken_is_refused(talker, model):
    overtaken, unstarted = model.stream(QUESTION), model.stream([50, 51], max_tokens=8)
    next(overtaken)
    assert model.generate([40, 41], max_tokens=8).tokens == talker.tokens([40, 41])
    with pytest.raises(InputError, match="another answer"):
        next(overtaken)
    assert [piece.token for piece in unstarted] == talker.tokens([50, 51])


def test_an_engine_reuses_answers_of_several_chats_and_of_an_earlier_engine(talker, tmp_path):
    options = {
        "backend": "cpu",
        "context": 200,
        "conversations_ram": "8 MiB",
        "conversations_dir": tmp_path / "kept",
    }
    chats = [[40 + chat] * 110 for chat in range(3)]
    for turn in range(2):
        with engine.load(talker.artifact(6), **options) as model:
            for ids in chats * 2:
                found = model.generate(ids, max_tokens=8)
                assert (found.tokens, model.context) == (talker.tokens(ids), 200)
                assert found.reused_tokens == (len(ids) - 3 if turn or len(ids) > 110 else 0)
                ids += [*found.tokens, 7, 8]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 0}, "context is 0"),
        ({"context": "32k"}, "context is '32k'"),
        ({"kv_type": ""}, "no KV type"),
        ({"kv_type": 8}, "no KV type"),
        ({"conversations_ram": -1}, "conversations_ram"),
        ({"conversations_ram": "8192"}, "conversations_ram is only 8,192 bytes"),
        ({"conversations_disk": "1GiB"}, "conversations_disk limits"),
        ({"conversations_disk": 32, "conversations_dir": "kept"}, "conversations_disk is only 32 bytes"),
        ({"conversations_dir": ""}, "conversations_dir is ''"),
        ({"conversations_dir": 5}, "conversations_dir is 5"),
        ({"conversations_dir": __file__}, "cannot make a folder"),
    ],
)
def test_bad_settings_are_refused_before_the_artifact_is_read(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        engine.load(tmp_path / "absent", backend="cpu", **options)


def test_a_folder_may_be_named_from_the_home_folder(talker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    with engine.load(talker.artifact(6), backend="cpu", conversations_dir="~/chats") as model:
        model.generate([40, 41], max_tokens=1)
    assert len(list((tmp_path / "chats").iterdir())) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it sets a mode")
def test_nobody_is_told_to_close_a_folder_that_is_meant_to_be_shared(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(InputError, match=r"conversations, such as a new one within it\.$"):
        engine.load("absent", conversations_dir=tmp_path)


def test_a_context_beyond_the_trained_length_gets_a_warning(talker):
    with pytest.warns(UserWarning, match="1,000,000 tokens is longer than the .* that the model states"):
        engine.load(talker.artifact(6), backend="cpu", context=10**6).close()


def test_threads_take_turns(talker, model):
    prompts = [[40, 41, token] for token in range(50, 58)]
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda prompt: model.generate(prompt, max_tokens=8).tokens, prompts))
    assert answers == list(map(talker.tokens, prompts))


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "has 0 tokens"),
        ([1] * 128, {}, "from 1 to 127"),
        ([264], {}, "not among the model's 264"),
        (["one", "two"], {}, "A prompt is a string"),
        ([1.5], {}, "A prompt is a string"),
        (b"bytes", {}, "A prompt is a string"),
        (CHAT[0], {}, "A prompt is a string"),
        (None, {}, "A prompt is a string"),
        ("a", {"max_tokens": 0}, "max_tokens is 0"),
        ("a", {"max_tokens": 2.5}, "max_tokens is 2.5"),
        ("a", {"stop": [5]}, "stop is"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(model, prompt, options, cause):
    for method in (model.generate, model.stream):
        with pytest.raises(InputError, match=cause):
            method(prompt, **options)


def test_a_closed_engine_answers_no_more(talker):
    with engine.load(talker.artifact(6), backend="cpu") as model:
        pieces = model.stream(QUESTION)
        next(pieces)
    with pytest.raises(StrataError, match="closed"):
        next(pieces)


@pytest.mark.parametrize(
    ("slot_limits", "options"),
    [
        ((None, None), {"layout": "split", "layer_split": (1,)}),
        ((ALL // 3, ALL // 3), {"layout": "peer"}),
    ],
    ids=["split", "peer"],
)
@pytest.mark.usefixtures("_two_cards")
def test_several_cards_give_one_cards_tokens(talker, slot_limits, options):
    answers = []
    for artifact in (talker.artifact(*slot_limits, **options), talker.artifact()):
        with engine.load(artifact, backend="cuda") as model:
            samplings = engine.Sampling(), engine.Sampling(1.1, 1.0, top_p=0.9, seed=1)
            answers.append(
                [model.generate(QUESTION, max_tokens=12, sampling=each).tokens for each in samplings]
            )
            assert len(model.experts.residency) == (1 if answers[1:] else 2)
    assert answers[0] == answers[1]
    assert answers[0][0] == talker.tokens(CHAT_TEXT, 12)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), "stand-in"])
def _two_cards(request, stand_in, monkeypatch):
    if request.param == "cuda":
        monkeypatch.setenv("STRATA_SHARE_CARD", "8,4")
    else:
        stand_in(devices_like_the_card_at_hand(2))


def test_a_model_without_a_family_is_refused_with_the_reason(tmp_path):
    artifact = build_for(write_model(tmp_path, "olmoe"), tmp_path / "artifact")
    with pytest.raises(engine.NoFamilyError, match="olmoe") as refusal:
        engine.load(artifact, backend="cpu")
    assert "olmoe" in refusal.value.reason


def test_weights_that_have_moved_are_named_with_model(tmp_path):
    talker = Talker(tmp_path)
    artifact, wanted = talker.artifact(), talker.text(CHAT_TEXT)
    moved = talker.path.rename(tmp_path / "moved.gguf")
    with pytest.raises(InputError, match="no longer at"):
        engine.load(artifact, backend="cpu")
    with engine.load(artifact, backend="cpu", model=moved) as model:
        assert model.generate(QUESTION, max_tokens=8).text == wanted


def test_the_dense_part_may_come_from_another_file_of_the_same_model(talker, tmp_path):
    artifact = build_for(write_model(tmp_path / "experts"), tmp_path / "artifact")
    with engine.load(artifact, backend="cpu", dense=talker.path) as model:
        assert model.generate(QUESTION, max_tokens=8).text == talker.text(CHAT_TEXT)
    router = {"blk.1.ffn_gate_inp.weight": model_tensors("qwen3moe", seed=1)["blk.1.ffn_gate_inp.weight"]}
    with pytest.raises(InputError, match="routers differ in 1 of 2 layers"):
        engine.load(artifact, backend="cpu", dense=write_model(tmp_path / "tuned", tensors=router))
    with pytest.raises(InputError, match="it has 3 layers, and the model 2"):
        engine.load(artifact, backend="cpu", dense=write_model(tmp_path / "deeper", layers=3))


@pytest.mark.skipif(sys.platform != "linux", reason="it changes mapped files")
@pytest.mark.parametrize("changed", ["model", "dense"])
def test_no_token_comes_from_a_file_that_has_changed(talker, tmp_path, changed):
    files = {name: shutil.copy(talker.path, tmp_path / f"{name}.gguf") for name in ("model", "dense")}
    artifact = build_for(files["model"], tmp_path / "artifact")
    with engine.load(artifact, backend="cpu", dense=files["dense"]) as model:
        pieces = model.stream(QUESTION)
        next(pieces)
        os.utime(files[changed])
        next(pieces)
        norm = model_tensors("qwen3moe")["output_norm.weight"].tobytes()
        with files[changed].open("r+b") as file:
            file.seek(talker.path.read_bytes().index(norm))
            file.write(np.ones(HIDDEN, np.float32).tobytes())
        with pytest.raises(StrataError, match=f"{changed}.gguf was overwritten"):
            next(pieces)
    with pytest.raises(InputError, match=f"{changed}.gguf has changed|other weights"):
        engine.load(artifact, backend="cpu", dense=files["dense"])
