"""OpenAI's completion API over one model."""

from strata_compile.engine.extras import require_extra

require_extra("serve", "Serving")
