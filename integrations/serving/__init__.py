"""OpenAI's completion API over one model."""

from importlib.util import find_spec

from strata_compile.integrations import _MissingExtraError

if _missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
    raise _MissingExtraError(
        f"Serving needs {' and '.join(_missing)}.\n"
        "Install the serve extra: pip install 'strata-compile[serve]'"
    )
