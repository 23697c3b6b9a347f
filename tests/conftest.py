import os

import pytest

from strata_compile.runtime.cuda.cards import visible_cards


def pytest_collection_modifyitems(items):
    if not visible_cards():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "STRATA_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """One generated model, with an artifact for each kind of placement."""
    from support.artifacts import SmallModel

    return SmallModel(tmp_path_factory.mktemp("small"))
