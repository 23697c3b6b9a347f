"""Published traces, counts, tensor lists and nvidia-smi output. Their tests skip without them."""

import os
from pathlib import Path

DATA = Path(os.environ.get("STRATA_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")
