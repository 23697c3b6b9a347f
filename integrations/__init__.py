"""All that needs torch."""

from strata_compile.integrations.extras import require_extra

require_extra("torch", "Running a whole model")

from strata_compile.integrations.loading import load_model, load_tokenizer  # noqa: E402

__all__ = ["load_model", "load_tokenizer"]
