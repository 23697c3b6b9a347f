"""Refusals and failures, in the shape that OpenAI's clients read."""

from collections.abc import Mapping

from fastapi.responses import JSONResponse

from strata_compile.formats.errors import InputError, StrataError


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

    def response(self) -> JSONResponse:
        return JSONResponse(self.document(), self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    """Of what went wrong before a request reached the model."""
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
