"""Seeded damage to a JSON file: mostly to its values, and some to its bytes."""

import json
import random

_NUMBERS = (-1, 0, 1, 2, 3, 255, 256, 65_536, 2**31, 2**60, 2**64, 10**400, 0.5, -0.5, 1e308, float("nan"))
_OTHERS = (None, True, "", "0-65535", "../x", "\ud800", "x" * 5000, [], [[]], [0], {}, {"": None})


def json_mutants(data, count):
    rng = random.Random(0)
    for _ in range(count):
        if rng.random() < 0.15:
            at = rng.randrange(len(data))
            yield data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.choice((0, 1, 40, len(data))) :]
            continue
        document = json.loads(data)
        for _ in range(rng.choice((1, 1, 1, 2, 4))):
            _edit(document, rng)
        yield json.dumps(document).encode()


def _edit(document, rng):
    if not (places := list(_places(document))):
        return
    (holder, key), (other, other_key) = rng.choices(places, k=2)
    kind = rng.randrange(6)
    if kind == 0:
        del holder[key]
    elif kind == 1 and isinstance(holder, list):
        holder.insert(key, _copy(holder[key]))
    elif kind == 2:
        holder[key] = _copy(other[other_key])
    else:
        holder[key] = _copy(rng.choice(_OTHERS if kind == 3 else _NUMBERS))


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _copy(value):
    return json.loads(json.dumps(value))
