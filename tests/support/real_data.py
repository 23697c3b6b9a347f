"""Published traces, counts, tensor lists and nvidia-smi output. Their tests skip without them.

traces/      routing as CSV, from AmanPriyanshu/GPT-OSS-MoE-ExpertFingerprinting, deepseek-ai/ESFT and
             Helldez/BigMoeOnEdge
counts/      uses of each expert, from doramirdor/mbolt
models/      types and sizes as TSV, from the Strata project and Thireus's GGUF Tool Suite
nvidia-smi/  saved output, from influxdata/telegraf, lampaa/nvidia-smi-rest,
             utkuozdemir/nvidia_gpu_exporter and ikawrakow/ik_llama.cpp
"""

import os
from pathlib import Path

DATA = Path(os.environ.get("STRATA_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")
