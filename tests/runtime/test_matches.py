"""Look-up's search on each back end, against brute force."""

from contextlib import closing
from random import Random

import numpy as np
import pytest

from strata_compile.codegen.dense.draft import lower_match
from strata_compile.formats.errors import InputError
from strata_compile.formats.kernels.batch import NO_TOKEN, Mode
from strata_compile.formats.kernels.matches import MATCH_WORDS, MOST_MATCHED, SEARCH_BLOCKS, TILE_TOKENS
from strata_compile.runtime.cpu.operators.match import find_match
from strata_compile.runtime.cuda.device.cards import visible_cards
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.cuda.histories import Histories
from strata_compile.runtime.cuda.record import Record
from strata_compile.runtime.model.steps import Batch, Bias, Draw, Feed
from strata_compile.runtime.model.store import Bounds
from support.bare_kernels import BareKernels
from support.feeding import skip
from support.graphs import RandomModel

ROUND = SEARCH_BLOCKS * TILE_TOKENS  # beyond it, a block has several tiles
LONGEST = 2 * ROUND + 9
NONE = [0] * MATCH_WORDS


def brute_force(text):
    best, source = 2, None
    for end in range(1, len(text)):
        size = 0
        while size < min(end, MOST_MATCHED) and text[end - 1 - size] == text[-1 - size]:
            size += 1
        if size >= best:
            best, source = size, end
    if source is None:
        return NONE
    copied = list(text)
    for at in range(source, source + MATCH_WORDS - 1):
        copied.append(copied[at])
    return [best, *copied[len(text) :]]


@pytest.fixture(scope="module")
def search(backend):
    """For each text, a step feeds so many rows before its last token and then so many wrong drafts."""
    if backend == "cpu":
        yield lambda *cases: [find_match(np.int32(text[:-1]), text[-1]) for text, _, _ in cases]
        return
    visible = visible_cards()[0]
    with closing(Context(visible)) as context:
        kernels, record = BareKernels(context, visible.arch), Record(context)
        histories = Histories(context, Bounds(LONGEST, LONGEST, {}, 3))
        kernels.spaces |= {name: value for (name, _), value in histories.arguments.items()}

        def on_card(*cases):
            feeds, positions, chosen = [], [], []
            for n, (text, rows, wrong) in enumerate(cases):
                positions.append(position := len(text) - 1 - rows)
                histories.write(2 - n, np.int32(text[:position]))
                rejected = [text[-1] + 1, *text[-2:] * 3][:wrong]
                feeds.append(Feed(2 - n, text[position:-1] + rejected, rows + wrong))
                chosen += text[position + 1 :] + [*rejected[1:], 0][:wrong]
            batch = Batch(Mode.VERIFY, feeds, positions, len(chosen))
            record.write(batch, batch.outputs)
            histories.append(batch)
            kernels.describe(*((0, feed.outputs) for feed in feeds))
            record._record["chosen"][0, : len(chosen)] = chosen
            kernels.stream.upload(kernels.spaces["batch"], record._record.view(np.uint8))
            kernels.launch([lower_match()])
            kernels.stream.wait()
            return np.reshape(histories.matches(batch), (-1, MATCH_WORDS)).tolist()

        yield on_card


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([7, 7], NONE),
        ([1, 2, 3, 4, 5, 6, 9, 3], NONE),
        ([1, 2, 3, 4, 5, 6, 9, 1, 2], [2, 3, 4, 5, 6, 9, 1, 2]),
        ([1, 2, 3, 4, 0, 2, 3, 5, 1, 2, 3], [3, 4, 0, 2, 3, 5, 1, 2]),  # the longer match, not the later
        ([1, 2, 3, 1, 2, 4, 1, 2], [2, 4, 1, 2, 4, 1, 2, 4]),  # of equals the later, which repeats
        ([0, 0, 0], [2, 0, 0, 0, 0, 0, 0, 0]),
        ([3] * 99, [MOST_MATCHED, 3, 3, 3, 3, 3, 3, 3]),
        ([0, 0, 0, 0, NO_TOKEN], NONE),
    ],
)
def test_the_longest_and_then_the_latest_match_is_found(search, text, expected):
    assert search((text, 1, 0)) == [expected] == [brute_force(text)]


def random_text(random, length):
    """Of few letters, or of many with its ending copied to a few places, or of one phrase."""
    kind = random.randrange(3)
    if kind == 2:
        return (random.choices(range(5), k=random.randint(1, 40)) * length)[:length]
    text = random.choices(range(150_000 if kind else random.randint(2, 9)), k=length)
    for _ in range(3 * kind):
        end = random.randint(1, length)
        size = min(random.choice([2, 9, 40]), end)
        text[end - size : end] = text[-size:]
    return text


def random_case(random, length, most_rows=8):
    rows = random.randint(1, min(most_rows, length - 1))
    return random_text(random, length), rows, random.randint(0, most_rows - rows)


@pytest.mark.parametrize("edge", [4, 32, 512, TILE_TOKENS, 2 * TILE_TOKENS, ROUND, 2 * ROUND])
@pytest.mark.sweep(edge=[4, 32, TILE_TOKENS])
def test_texts_that_end_around_an_edge(search, edge):
    random = Random(edge)
    for length in range(edge - 2, edge + 3):
        case = random_case(random, length)
        assert search(case) == [brute_force(case[0])]


@pytest.mark.parametrize(
    ("tiles", "edge"), [(2, 1), (3, 2), (SEARCH_BLOCKS + 1, SEARCH_BLOCKS), (32, 7), (32, 8)]
)
@pytest.mark.sweep(tiles=[2])
def test_a_match_that_ends_around_a_tiles_edge_beats_an_earlier_one_as_long(search, tiles, edge):
    for beyond in (-6, 0, 1, 31):
        text = Random(beyond).sample(range(150_000), (tiles - 1) * TILE_TOKENS + 99)
        end = edge * TILE_TOKENS + beyond
        for each in (50, end - 50, end):
            text[each - 35 : each] = text[-35:]
        assert search((text, 2, 1)) == [[MOST_MATCHED, *text[end : end + MATCH_WORDS - 1]]]


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sweep(seed=[0])
def test_several_sequences_are_searched_in_one_step(search, seed):
    random = Random(seed)
    lengths = random.sample([random.randint(2, most) for most in (40, 900, 3 * TILE_TOKENS)], 3)
    cases = [random_case(random, length, rows) for length, rows in zip(lengths, (3, 1, 4), strict=True)]
    assert search(*cases) == [brute_force(text) for text, _, _ in cases]


@pytest.mark.parametrize("ahead", [0, 2])
@pytest.mark.stand_in_sweep(ahead=[])
def test_each_way_of_choosing_a_token_leads_on_to_the_search(backend, ahead):
    shape, random = RandomModel(windows=(None,), draft=bool(ahead)), Random(0)
    logits = np.empty(shape.vocabulary, np.float32)
    with shape.load(backend, sequences=2) as model:
        texts = {model.new_sequence(): random.choices([1, 2], k=length) for length in (20, 9)}
        for sequence, text in texts.items():
            model.write_history(sequence, text)
            skip(model, sequence, text[:-1])
        for options in ({}, {"logits_out": logits}, {"temperature": 1.0}):
            feeds = [Feed(sequence, [text[-1], 1, 1], 3) for sequence, text in texts.items()]
            draws = [Draw(bias=Bias(np.array([n]), np.float32([99])), **options) for n in (1, 2, 1, 1, 1, 2)]
            verdicts = model.verify(feeds, draws, ahead, looks_up=True)
            assert [each.tokens for each in verdicts] == [[1, 2], [1, 1, 2]]
            for text, verdict in zip(texts.values(), verdicts, strict=True):
                text += verdict.tokens
                assert [verdict.matched, *verdict.following] == brute_force(text)
                assert len(verdict.drafts) == ahead


def test_a_sequence_cannot_search_what_an_earlier_one_of_its_number_wrote():
    with RandomModel().load("cpu") as model:
        model.write_history(earlier := model.new_sequence(), [5, 6, *range(11, 19)])
        model.free(earlier)
        skip(model, sequence := model.new_sequence(), [1] * 10)
        model.write_history(sequence, [1] * 9)
        with pytest.raises(InputError, match="Write its history"):
            model.verify([Feed(sequence, [5])], [Draw()], looks_up=True)
        assert (sequence, model.length(sequence)) == (earlier, 10)


def test_a_history_longer_than_the_context_is_refused():
    with RandomModel().load("cpu", context=4) as model, pytest.raises(InputError, match="the context is 4"):
        model.write_history(model.new_sequence(), [1] * 5)
