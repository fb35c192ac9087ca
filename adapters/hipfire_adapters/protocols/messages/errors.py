"""A refusal in the shape of Anthropic's errors."""

from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols.fields import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# The pipeline's errors name a field as Chat does. These fields have another name in Messages.
_PARAMS = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "thinking_token_budget": "thinking.budget_tokens",
}


def error_body(error: TurnError) -> Json:
    """The error as a reply's body, or as the last event of a stream."""
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.message
    if error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # On these words, agents compact their history.
    details = {"error_code": error.code, "param": _PARAMS.get(error.param or "", error.param)}
    return {"type": "error", "error": {"type": kind, "message": message, "details": details}}
