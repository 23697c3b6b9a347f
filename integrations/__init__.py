"""All that needs torch."""

from strata_compile.engine.extras import require_extra

require_extra("torch", "Running a model in transformers")

from strata_compile.integrations.loading import load_model, load_tokenizer  # noqa: E402

__all__ = ["load_model", "load_tokenizer"]
