"""What the gateway checks before it reads a body, and the handler checks where it stands alone."""

from inf2serve.errors import RequestError
from inf2serve.protocols.limits import BODY_BYTES


def offered_keys(authorization: str, api_key: str = "") -> list[str]:
    """The keys in the values of OpenAI's header and of Anthropic's."""
    scheme, _, bearer = authorization.partition(" ")
    return [bearer.strip() if scheme.lower() == "bearer" else "", api_key.strip()]


def wrong_key() -> RequestError:
    return RequestError("Send the API key as 'Authorization: Bearer KEY'", status=401)


def check_body_size(size: int) -> None:
    if size > BODY_BYTES:
        raise RequestError(f"The body is over the limit of {BODY_BYTES} bytes", status=413)
