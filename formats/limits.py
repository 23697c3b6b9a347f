"""How much a file may ask for. Each is well above real use, and docs/limits.md has the main ones."""

MOST_LAYERS = 1 << 10
MOST_EXPERTS = 1 << 16  # of a layer; a profile names an expert in 16 bits
MOST_PAIRS = 1 << 20  # of a layer and an expert
MOST_TOP_K = 256
MOST_CARDS = 64  # that a machine lists
MOST_FILE_BYTES = 256 << 20  # of one that is read whole, unless its kind has a limit of its own
MOST_MANIFEST_BYTES = 16 << 20
MOST_MANIFEST_RECORDS = 1 << 15  # objects and lists, besides its graph
MOST_GRAPH_RECORDS = 3 << 15
MOST_MANIFEST_VALUES = 1 << 17  # besides its heat and its graph
MOST_GRAPH_VALUES = 1 << 19  # in a manifest; a layer takes about 200
MOST_LISTED_FAULTS = 1 << 12  # more are only counted, since the validator lists all or none
MOST_TABLE_BYTES = 1 << 20  # of an artifact's index, and of each launch table
MOST_PROGRAM_BYTES = 16 << 20  # of one architecture's launches
MOST_PROGRAM_VALUES = 1 << 20  # likewise, counted by commas; a layer takes about 600
MOST_CODE_BYTES = 128 << 20  # of an artifact's sources and cubins together

# Gzip, and the text of prompts and recordings
MOST_ZIPPED_BYTES = 256 << 20
MOST_GZIP_RATIO = 200  # past the first 16 MiB; real traces shrink about fourfold
MOST_JOINED_GZIP_BYTES = 256 << 20  # once unzipped, since only unzipping tells their size
MOST_TEXT_BYTES = 64 << 20

# Profiles and traces
MOST_PROFILE_BYTES = 1 << 30  # once unzipped; through a pipe, MOST_FILE_BYTES
MOST_ENCODED_PROFILE_BYTES = 64 << 20  # of JSON or base64
MOST_PROFILE_VALUES = 1 << 20  # of JSON, counted by its commas, colons, quotes and opening brackets
MOST_PT_BYTES = 256 << 20  # of a .pt file, and of its tensor
MOST_PT_RECORDS = 1 << 12
MOST_PICKLE_BYTES = 256 << 10
MOST_CSV_LINE = 1 << 20  # in characters
MOST_CSV_COLUMNS = 1 << 12
MOST_JOINED_FILES = 1 << 12  # CSVs or arrays in one file
MOST_TRACE_IDS = 1 << 28  # layers × tokens × top-k
MOST_COUNT = 1 << 53  # of an expert's uses; float64 is exact up to here

# Machines and clusters
MOST_MACHINE_BYTES = 4 << 20  # nvidia-smi's XML takes up to 62 kB a card
MOST_TOML_BYTES = 256 << 10
MOST_TOML_DOTS = 128  # in a line, since a dotted key takes `tomllib` quadratic memory
MOST_SMI_LINES, MOST_SMI_CHARACTERS = 1 << 12, 1 << 19  # outside XML
MOST_SMI_TAGS = 1 << 18  # of XML, with their attributes
MOST_SMI_LOGS = 32  # runs of nvidia-smi whose XML is joined in one file
MOST_VALUE_CHARACTERS = 256
MOST_HOSTS = 64
MOST_PLANNED_CARDS = 8  # of one machine, since the planner tries every set of them
MOST_AMOUNT = 1 << 50  # of a size in bytes or a rate in bytes a second, so that sums stay within 64 bits
LEAST_BYTES_PER_S = 100_000
MOST_LATENCY_US = 10**7
MOST_WHOLE_NUMBER = 10**9  # of max_experts, and of the planner's flags

# Models. What headers hold is counted over all of a model's shards
MOST_SHARDS = 1 << 11
MOST_HEADER_BYTES = 64 << 20
MOST_MODEL_JSON_BYTES = 32 << 20  # of config.json, an index or one safetensors header
MOST_MODEL_JSON_VALUES = 1 << 20  # in one of those, counted by its commas, colons and opening brackets
MOST_SAFETENSORS_VALUES = 1 << 22  # in all headers, counted likewise; a tensor takes about 12
MOST_GGUF_ENTRIES = 1 << 14  # tensors, and likewise metadata keys
MOST_GGUF_VALUES = 1 << 21  # strings in arrays, and likewise numbers
MOST_NAME_CHARACTERS = 256  # of a tensor or a metadata key, and the digits of a number in JSON
MOST_DIMENSIONS = 8  # of a tensor
MOST_WIDTH = 1 << 18  # the hidden size, and an expert's FFN size
MOST_PACK_BYTES = 1 << 20  # of native_experts.txt
MOST_HUB_NAME_CHARACTERS = 1 << 10
