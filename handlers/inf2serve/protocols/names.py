"""Names that mean the same to the gateway and to the handler."""

TGI_ROOT = "compat_generate"
"""The handler's path for a POST to `/`. It is TGI's own name for that route."""
TGI_PATHS = (TGI_ROOT, "generate", "generate_stream", "chat_tokenize", "info")
OPEN_PATHS = ("", "invocations")
"""Here the body chooses the wire format."""
PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "inputs", "prompt")
"""The parts of a prompt in every wire format, in the order in which templates put them."""

SCOPE_HEADER = "inf2serve-scope"
TICKET_HEADER = "inf2serve-ticket"
EAGER_HEADER = "inf2serve-eager"
"""Asks for the 200 as soon as the body is parsed, since TorchServe tells of a disconnect only after
that. A failure before the first byte then leaves the body empty, and only the summary has it."""


def is_unnamed(model: str) -> bool:
    """Whether this is how Hugging Face's clients ask for whichever model is served."""
    return model in ("", "tgi", "dummy") or model.startswith(("http://", "https://"))
