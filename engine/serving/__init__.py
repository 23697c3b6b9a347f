"""OpenAI's and Anthropic's APIs over one model."""

from strata_compile.engine.extras import require_extra

require_extra("serve", "Serving")
