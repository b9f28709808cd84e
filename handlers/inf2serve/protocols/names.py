"""Names of paths, models and fields that mean the same to the gateway and to the handler."""

TGI_ROOT = "compat_generate"
"""The handler's path for a POST to `/`. It is TGI's own name for that route."""
TGI_PATHS = (TGI_ROOT, "generate", "generate_stream", "chat_tokenize", "info")
OPEN_PATHS = ("", "invocations")
"""Here the body chooses the wire format."""
UNNAMED_MODELS = ("", "tgi", "dummy")
"""What Hugging Face's clients send as `model` when they mean whichever one is served."""
PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "inputs", "prompt")
"""The parts of a prompt in every wire format, in the order in which templates put them."""
