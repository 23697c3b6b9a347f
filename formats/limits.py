"""How much a file may ask for. Each is well above real use, and docs/limits.md lists them."""

MOST_LAYERS = 1 << 10
MOST_EXPERTS = 1 << 16  # of a layer; a profile names an expert in 16 bits
MOST_PAIRS = 1 << 20  # of a layer and an expert
MOST_TOP_K = 256
MOST_CARDS = 64  # that a machine lists
MOST_NESTING = 64  # of JSON, TOML and XML
MOST_FILE_BYTES = 256 << 20  # of one that is read whole, unless its kind has a limit of its own
