from pathlib import Path

import pytest

from strata_compile.formats.errors import InputError
from support.profile_files import parse_profile

COUNTS = "layer,expert,count\n1,0,1200\n1,2,5\n2,1,7\n"
ROUTES = "# layer=1 expert_bytes=9\nphase,step,layer,slot,expert,weight\n" + "".join(
    f"{token},1,{slot},{expert},0.5\n"
    for token, ids in (("prefill,0", (3, 1)), ("decode,0", (0, 2)), ("decode,1", (1, 0)))
    for slot, expert in enumerate(ids)
)
TOKENS = [[3, 1], [0, 2], [1, 0]]


def parse(text):
    return parse_profile(text.encode(), Path("rows"))


@pytest.mark.parametrize(
    "text",
    [
        COUNTS,
        f"```csv\n{COUNTS}```\n",
        "\ufeffUse by layer\r\n\r\n" + COUNTS.upper().replace(",", ";").replace("\n", "\r\n"),
        COUNTS.replace("layer,expert,count", "layer_id,Expert ID,hits"),
        COUNTS.replace("1200", '"1,200"'),
        COUNTS.replace("1200", "1\u202f200"),
        COUNTS.replace("1200", "1200.0"),
        COUNTS.replace("1200", "1000") + "count,expert,layer\n200,0,1\n",
        "layer,expert\n" + "1,0\n" * 1200 + "1,2\n" * 5 + "2,1\n" * 7,
    ],
    ids=["plain", "pasted", "spreadsheet", "names", "comma", "space", "float", "joined", "a row a use"],
)
def test_every_spelling_gives_the_same_counts(text):
    profile = parse(text)
    assert profile.counts.tolist() == [[0, 0, 0], [1200, 0, 5], [0, 7, 0]]
    assert (profile.named_layers, profile.trace) == ((1, 2), None)


@pytest.mark.parametrize("text", [ROUTES, ROUTES.replace("slot", "other")], ids=["slots", "no slots"])
@pytest.mark.parametrize("copies", [1, 2])
def test_routes_make_tokens(text, copies):
    assert parse(text * copies).trace[1].tolist() == TOKENS * copies


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer,expert,count\n", "no rows"),
        (COUNTS.replace("1200", "1.200"), "line 2: count is 1.200, whose point may mark thousands"),
        (COUNTS.replace("1200", "-3"), "line 2: count is -3, outside"),
        (COUNTS + "total,,1212\n", "line 5: layer is 'total'"),
        ("prompt,layer,expert,count\na,1,1,5\na,1,2,7\nTotal,2,3,12\n", "line 4: this row is a total"),
        (COUNTS.replace("count", "amount"), "no column is named count"),
        (COUNTS + ROUTES, "line 6: this header has other columns"),
        ("layer,expert,count\n0,0,0\n", "not all zero"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(InputError, match=f"^rows.*{message}"):
        parse(text)


def test_a_fault_far_into_a_file_has_its_line():
    with pytest.raises(InputError, match="line 200005: expert is 'x'"):
        parse(COUNTS + "10,10,1\n" * 200_000 + "1,x,1\n")


BY_PROMPT = "prompt,layer,expert,{}\n0,0,0,900\n0,0,1,5\n1,0,1,7\n1,0,2,30\n"


@pytest.mark.parametrize(
    "name",
    ["num_tokens", "n_tokens", "Token Count", "numTokens", "hit_count", "tokens_routed", "cnt", "# of uses"],
)
@pytest.mark.parametrize("key", ["prompt", "step", "dataset"])
def test_a_column_that_is_named_like_a_count_is_used(name, key):
    profile = parse(BY_PROMPT.format(name).replace("prompt", key))
    assert (profile.counts.tolist(), profile.trace) == ([[900, 12, 30]], None)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (BY_PROMPT.format("amount"), "amount"),
        (BY_PROMPT.format("amount").replace("prompt", "step") + "1,0,3,4\n2,0,1,1\n", "amount"),
        (BY_PROMPT.format("load").replace("prompt", "step").replace("1,0,2", "1,0,0"), "load"),
        (BY_PROMPT.format("weight"), "weight"),
        ("prompt;layer;expert;share\na;0;0;0,9\na;0;1;0,1\nb;0;1;1,0\n", "share"),
        ("prompt,layer,expert,pct\na,0,0,90%\na,0,1,10%\nb,0,1,100%\n", "pct"),
        ("prompt,layer,expert,num_tokens\n0,0,0,50\n0,0,1,50\n0,0,1,50\n1,0,2,8\n", "num_tokens"),
        ("prompt,layer,expert,num_tokens,num_hits\n0,0,0,50,3\n0,0,1,50,4\n1,0,1,8,1\n", "num_hits"),
    ],
    ids=["unknown", "by step", "all by step", "sums", "shares", "per cent", "a prompt's length", "two"],
)
def test_numbers_that_may_be_counts_are_not_passed_over(text, name):
    with pytest.raises(InputError, match=f"^rows, line 1: .*{name}.*name (it|that column) count"):
        parse(text)


def test_what_describes_a_use_or_a_token_is_no_count():
    uses = "prompt,layer,expert,weight,text\na,0,0,0.7,x\na,0,1,0.3,7\na,0,1,0.6,y\n"
    assert parse(uses).counts.tolist() == [[1, 2]]
    for name in ("num_tokens", "residency"):
        assert parse(ROUTES.replace("weight", name).replace("0.5", "3")).trace[1].tolist() == TOKENS
