"""All that needs torch."""

from importlib.util import find_spec

from strata_compile.formats.errors import StrataError


class _MissingExtraError(StrataError, ImportError):
    pass


if _missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
    raise _MissingExtraError(
        f"Running a whole model needs {' and '.join(_missing)}.\n"
        "Install the torch extra: pip install 'strata-compile[torch]'"
    )

from strata_compile.integrations.loading import load_model, load_tokenizer  # noqa: E402

__all__ = ["load_model", "load_tokenizer"]
