import os
import sys
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") and find_spec("transformers") else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _leave_other_workers_their_cores():
    if "PYTEST_XDIST_WORKER" in os.environ and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """A checkpoint that no test changes."""
    from support.tiny_models import save_tiny

    return save_tiny("qwen3_moe", tmp_path_factory.mktemp("qwen"))
