"""Verifying drafts, and making them with a draft layer, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.checks import graph_fault
from strata_compile.formats.graph.draft import draft_of, without_draft
from strata_compile.formats.graph.memory import pools, value_row_bytes
from strata_compile.formats.kernels.batch import Mode
from strata_compile.runtime.model.steps import Draw, Feed
from support.feeding import EXACT, every_regime, require_close, skip
from support.graphs import DELTA, RandomModel, apart

SHAPES = {
    "summed": RandomModel(windows=(DELTA, None), gated=True, shared_expert=True, draft=True),
    "streams": RandomModel(windows=(None,), streams=4, index=(2, 64, 4, 3), ngrams=("F16", 16), draft=True),
}
SUMMED = SHAPES["summed"]


def verify(model, sequence, tokens, ahead):
    (verdict,) = model.verify([Feed(sequence, tokens, len(tokens))], [Draw()] * len(tokens), ahead)
    return verdict


def greedy_after(model, sequence, token, count):
    twin, tokens = model.fork(sequence), [token]
    for _ in range(count):
        tokens += model.sample([Feed(twin, tokens[-1:])], Mode.DECODE, [Draw()])
    model.free(twin)
    return tokens[1:]


def require_drafts(shape, tokens, drafts, logits):
    assert apart(logits[None], shape.draft_logits(tokens, drafts[:-1])[None]) < EXACT
    assert drafts[-1] == logits.argmax()


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.stand_in_sweep(name=["summed"])
def test_the_draft_layer_follows_whatever_was_accepted(backend, name):
    """Its rows cross a page's end, and each pass leaves rejected rows and drafts behind in the cache."""
    shape = SHAPES[name]
    tokens = shape.tokens(58)
    with shape.load(backend, sequences=2, chunk_tokens=32) as model:
        sequence = model.new_sequence()
        skip(model, sequence, tokens[:-1])
        for right, wrong, ahead in [(0, 0, 1), (2, 2, 3), (0, 3, 2), (3, 0, 2), (1, 1, 0), (0, 0, 2)]:
            expected = greedy_after(model, sequence, tokens[-1], right + 1)
            drafts = expected[:right] + [(expected[right] + 1) % shape.vocabulary] * wrong
            verdict = verify(model, sequence, [tokens[-1], *drafts], ahead)
            tokens += verdict.tokens
            assert (verdict.tokens, len(verdict.drafts)) == (expected, ahead)
            assert model.length(sequence) == len(tokens) - 1
            if ahead:
                require_drafts(shape, tokens, verdict.drafts, model.draft_logits(1)[0])
        model.free(sequence)
        assert model.held_blocks == 0


def test_several_sequences_accept_and_draft_each_by_itself(backend):
    texts = [SUMMED.tokens(length, seed=length) for length in (1, 20, 9)]
    with SUMMED.load(backend, 8, sequences=4) as model:
        feeds, expected = [], []
        for tokens, (right, wrong) in zip(texts, [(1, 2), (0, 0), (2, 0)], strict=True):
            skip(model, sequence := model.new_sequence(), tokens[:-1])
            expected.append(own := greedy_after(model, sequence, tokens[-1], right + 1))
            drafts = own[:right] + [(own[right] + 1) % SUMMED.vocabulary] * wrong
            feeds.append(Feed(sequence, [tokens[-1], *drafts], 1 + len(drafts)))
        verdicts = model.verify(feeds, [Draw()] * 8, 2)
        logits = model.draft_logits(3)
        assert sum(use.misses for use in model.experts.usage())
    assert [each.tokens for each in verdicts] == expected
    for tokens, verdict, row in zip(texts, verdicts, logits, strict=True):
        require_drafts(SUMMED, tokens + verdict.tokens, verdict.drafts, row)


@pytest.mark.parametrize("name", SHAPES)
def test_the_model_itself_is_the_same_with_a_draft_layer(backend, name):
    shape = SHAPES[name]
    assert graph_fault(shape.graph) is None
    assert without_draft(shape.graph) == replace(shape, draft=False).graph
    with shape.load(backend) as model:
        require_close(every_regime(model, tokens := shape.tokens(24)), shape.logits(tokens)[-16:], EXACT)
        assert model.experts.layers == tuple(range(len(shape.windows)))


def test_a_resumed_sequence_drafts_as_the_first_did(backend):
    tokens = SUMMED.tokens(30)
    with SUMMED.load(backend, sequences=2) as model:
        first, second = model.new_sequence(), model.new_sequence()
        skip(model, first, tokens[:-1])
        model.resume(second, tokens[:-1], model.hold(first, 0, 1), model.snapshot(first))
        results = [(verify(model, each, tokens[-1:], 2), model.draft_logits(1)) for each in (first, second)]
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    ("shape", "ahead", "cause"),
    [(SUMMED, 8, "cannot draft 8"), (SUMMED, 4, "the context is 4"), (RandomModel(), 1, "cannot draft 1")],
)
def test_drafts_that_cannot_be_made_are_refused(shape, ahead, cause):
    with shape.load("cpu", context=4) as model, pytest.raises(InputError, match=cause):
        verify(model, model.new_sequence(), [1], ahead)


def test_a_draft_that_needs_the_other_layers_is_no_graph():
    graph = SUMMED.graph
    draft = draft_of(graph)
    operators = [replace(each, embedded=draft.x) if each.kind == "pair" else each for each in graph.operators]
    operators = [replace(each, hidden=each.out - 1) if each.kind == "pair" else each for each in operators]
    assert graph_fault(replace(graph, operators=tuple(operators))) is not None
    for change in ({"result": draft.x}, {"logits": graph.logits}, {"result": 1 << 20}):
        operators = [replace(each, **change) if each is draft else each for each in graph.operators]
        assert graph_fault(replace(graph, operators=tuple(operators))) is not None


def test_a_draft_layer_adds_less_than_its_input_to_the_buffers_of_a_prompt():
    graph, experts_row_bytes = SHAPES["streams"].graph, 1 << 20
    more = [pools(each, experts_row_bytes).body.row_bytes for each in (graph, without_draft(graph))]
    assert more[0] - more[1] < value_row_bytes(graph, draft_of(graph).x)
