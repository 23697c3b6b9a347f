"""Refusals and failures, in the shapes that OpenAI's and Anthropic's clients read."""

from collections.abc import Mapping

from fastapi.responses import JSONResponse
from starlette.types import Scope

from strata_compile.engine.serving.request_log import remark
from strata_compile.formats.errors import InputError, StrataError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def document(self) -> dict[str, object]:
        kind = {429: "rate_limit_error"}.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_document(self) -> dict[str, object]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Its clients look for these words.
        lead = "prompt is too long. " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": lead + str(self)}}

    def response(self, scope: Scope) -> JSONResponse:
        """In the form of the API that was asked."""
        remark(scope, f"{self.status}, {self}")
        is_anthropic = "/v1/messages" in scope["path"]
        document = self.anthropic_document() if is_anthropic else self.document()
        return JSONResponse(document, self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    """Bad input is the client's fault, and anything else the server's."""
    if isinstance(error, ApiError):
        return error
    return ApiError(400, "invalid_value", str(error)) if isinstance(error, InputError) else failure(error)


def too_long(error: InputError, param: str) -> ApiError:
    return ApiError(400, "context_length_exceeded", str(error).replace("\n", " "), param=param)


def failure(error: Exception) -> ApiError:
    """It keeps only the message, since a traceback would keep the tensors of its frames."""
    message = str(error) if isinstance(error, StrataError) else f"unexpected {type(error).__name__}: {error}"
    return ApiError(500, "internal_error", message)


def out_of_memory(error: Exception) -> ApiError:
    return ApiError(503, "out_of_memory", str(error).replace("\n", " "))


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The server is shutting down.")
