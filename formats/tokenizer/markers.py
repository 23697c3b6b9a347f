"""Which added tokens give a conversation its structure, and so must not come from a message's text."""

import os
import re
from collections.abc import Collection, Iterable
from itertools import groupby

_BRACKETED = re.compile(r"<.+>|\[.+\]|◁.+▷")
# Gemma has tokens for these, which stand for the text itself.
_HTML = re.compile(
    r"</?(a|b|i|s|u|em|strong|sub|sup|code|blockquote|h[1-6]|table|caption|t(head|body|foot|[rhd])"
    r"|html|body|div|span|img|iframe|footer|ul|li)>"
)


def is_marker(token: str, templates: Iterable[str]) -> bool:
    """Of a token that its file does not call special. `<tool_call>` is one, and a run of spaces is not."""
    if len(token) > 2 and re.search(r"[^\w\s]", token) and any(token in source for source in templates):
        return True
    return bool(_BRACKETED.fullmatch(token)) and not _HTML.fullmatch(token)


def any_of(words: Collection[str]) -> str:
    """A pattern for the longest that matches. It is a tree, since a vocabulary may reserve thousands."""
    if not words:
        return "(?!)"
    shared = os.path.commonprefix(list(words))  # noqa: RUF071
    rests = sorted(word[len(shared) :] for word in words)
    branches = [any_of(list(group)) for first, group in groupby(rests, lambda rest: rest[:1]) if first]
    return re.escape(shared) + (f"(?:{'|'.join(branches)}){'' if rests[0] else '?'}" if branches else "")
