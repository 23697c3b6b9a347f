"""Random JSON schemas whose values are all short, so that even a random model comes to an end."""

_NAMES = ["id", "name", "größe", "a b", 'say "hi"', "<|im_end|>", "items"]
_CONSTANTS = ["red", "réd", "", "漢字", "<|im_start|>", "line\nbreak", 0, -7, 2.5, True, None, [1], {"a": 1}]
_PATTERNS = ["^[a-f0-9]{4}$", "^(yes|no)-[A-Z]{1,3}$", "^[0-9]{2}:[0-5][0-9]$"]


def random_schema(random, depth=2):
    """`random` is a `random.Random`."""
    low, size = random.randint(-50, 50), random.randint(0, 2)
    if not depth or random.random() < 0.25:
        return random.choice(
            [
                {"type": "string", "minLength": size, "maxLength": size + random.randint(0, 5)},
                {"type": "string", "pattern": random.choice(_PATTERNS)},
                {"type": "integer", "minimum": low, "maximum": low + random.randint(0, 999)},
                {"type": "integer", "exclusiveMinimum": low, "exclusiveMaximum": low + 30, "multipleOf": 7},
                {"type": "number", "minimum": low, "maximum": low + 3.5},
                {"type": ["boolean", "null"]},
                {"enum": random.sample(_CONSTANTS, 3)},
                {"const": random.choice(_CONSTANTS)},
            ]
        )
    parts = [random_schema(random, depth - 1) for _ in range(random.randint(1, 3))]
    properties = dict(zip(random.sample(_NAMES, len(parts)), parts, strict=True))
    required = [name for name in properties if random.random() < 0.7]
    record = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return random.choice(
        [
            record,
            record,
            {"type": "array", "items": parts[0], "minItems": size, "maxItems": size + 1},
            {"type": "array", "prefixItems": parts, "items": False, "minItems": len(parts)},
            {"anyOf": parts},
        ]
    )
