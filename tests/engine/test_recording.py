from strata_compile.engine.recording import passes_of, sequences_of
from strata_compile.formats.tokenizer import open_tokenizer
from support.family_models import write_model
from support.sample_text import CODE, PROSE


def test_texts_are_cut_to_the_context_and_share_the_tokens(talker):
    prose, word, code = map(talker.tokenizer.encode, texts := (PROSE, "the tide", CODE))
    whole = sequences_of(texts, talker.tokenizer, 64, None)
    assert (max(map(len, whole)), [id_ for ids in whole for id_ in ids]) == (64, prose + word + code)
    shared = sequences_of(texts, talker.tokenizer, 16, 40 + len(word))
    assert shared == [prose[:16], prose[16:20], word, code[:16], code[16:20]]


def test_every_sequence_opens_as_the_tokenizer_opens_a_text(talker, tmp_path):
    opening = open_tokenizer(str(write_model(tmp_path, keys={"tokenizer.ggml.add_bos_token": True})))
    prose = talker.tokenizer.encode(PROSE)
    assert sequences_of([PROSE], opening, 4, 7) == [[0, *prose[:3]], [0, *prose[3:5]]]


def test_a_pass_keeps_to_its_tokens_and_sequences():
    sequences = [[0] * length for length in (9, 3, 2, 1, 1, 1, 1)]
    assert [list(map(len, each)) for each in passes_of(sequences, 5, 3)] == [[9], [3, 2], [1, 1, 1], [1]]
