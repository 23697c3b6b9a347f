from importlib.util import find_spec

import pytest

# All but test_extra.py import torch.
collect_ignore_glob = [] if find_spec("torch") and find_spec("transformers") else ["test_[!e]*.py"]


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """A checkpoint that no test changes."""
    from support.tiny_models import save_tiny

    return save_tiny("qwen3_moe", tmp_path_factory.mktemp("qwen"))
