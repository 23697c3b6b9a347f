"""The part of a module that one kernel uses. It compiles faster, and many modules have it in common.

Overloads and specialisations share a name, so they stay or go together, and a declaration whose name is not
plain always stays. So g++ refuses the result if anything is missing from it.
"""

import re
from collections import defaultdict
from functools import cache, lru_cache

_COMMENT = re.compile(r"//.*")
_WORD = re.compile(r"[A-Za-z_]\w*")
_ATTRIBUTE = re.compile(r"\b(?:KERNEL\w*|alignas|__launch_bounds__|__maxnreg__|__align__)\([^()]*\)")
_TEMPLATE = re.compile(r"template <[^<>]*(?:<[^<>]*>[^<>]*)*>")
_TYPE = re.compile(r"\s*(?:struct|using)\s+(\w+)\s*[<{=;:](?!:)")
_FUNCTION = re.compile(r"[^=({]*\s(\w+)(?:<[^()=]*>)?\(")
_CONSTANT = re.compile(r"\s*(?:constexpr|__device__ const|\w+_BOOK)\b")
_VARIABLE = re.compile(r"(\w+)(?:\[[^\]]*\])*\s*(?:=(?!=)|;)")


def lines_used_by(source, name):
    """Each with its number in the source."""
    declarations, by_name = _index(source)
    waiting, kept = [None, name], set()
    while waiting:
        for index in by_name.get(waiting.pop(), ()):
            if index not in kept:
                kept.add(index)
                waiting += _names_and_words(declarations[index][1])[1]
    chosen = (declarations[index] for index in sorted(kept))
    return [line for first, text in chosen for line in enumerate(text.split("\n"), first)]


@lru_cache(maxsize=16)
def _index(source):
    declarations, by_name = list(_declarations(source)), defaultdict(list)
    for index, (_, text) in enumerate(declarations):
        for name in _names_and_words(text)[0]:
            by_name[name].append(index)
    return declarations, by_name


def _declarations(source):
    """The first line's number and the text of each, and of each directive between them."""
    lines, depth = [], 0
    for number, line in enumerate(source.split("\n"), 1):
        code = line.partition("//")[0].strip()
        if not (lines or code):
            continue
        lines.append(line)
        depth += code.count("{") - code.count("}")
        is_directive = lines[0].startswith("#")
        if not code.endswith("\\") if is_directive else depth == 0 and code.endswith((";", "}")):
            yield number + 1 - len(lines), "\n".join(lines)
            lines, depth = [], 0
    assert not lines, f"this declaration does not end: {lines[0]}"


@cache
def _names_and_words(text):
    """What it declares, or None if that is not plain, and all that it mentions."""
    code = _COMMENT.sub("", text)
    head = _TEMPLATE.sub("", _ATTRIBUTE.sub("", code))
    if head.startswith("#") or re.match(r"[^{]*\b(?:operator|static_assert|enum|namespace)\b", head):
        names = []
    elif found := _TYPE.match(head) or _FUNCTION.match(head):
        names = [found[1]]
    else:
        names = _VARIABLE.findall(head) if _CONSTANT.match(head) else []
    return names or [None], set(_WORD.findall(code))
