"""A checkpoint's tokenizer: text to ids, ids to bytes, and the chat template."""

import re
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import jinja2
import llguidance
import webencodings

from inf2serve.checkpoint import Checkpoint
from inf2serve.engine.chat_template import ChatTemplate
from inf2serve.engine.markers import MARKERS
from inf2serve.engine.tokenizer_files import fills_in, load_tokenizer
from inf2serve.errors import RequestError, SetupError


class Tokenizer:
    """Safe to share between threads. Encoding releases the interpreter lock."""

    def __init__(self, checkpoint: Checkpoint, chat_template: Path | None = None) -> None:
        """`chat_template` is a Jinja file that takes the place of the checkpoint's template."""
        if not checkpoint.has_tokenizer:
            raise SetupError(
                f"{checkpoint.tokenizer_path} has no tokenizer; copy the model's tokenizer files "
                "there, or set handler.model_name to a model that has them"
            )
        self._wrapped = load_tokenizer(checkpoint.tokenizer_path)
        self._lock = threading.Lock() if fills_in(self._wrapped) else nullcontext()
        backend = self._wrapped.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self.family = checkpoint.architecture.family
        self.vocab_size = checkpoint.architecture.vocab_size

        declared = checkpoint.generation.get("eos_token_id")
        ends = [
            *(declared if isinstance(declared, list) else [declared]),
            self._wrapped.eos_token_id,
        ]
        self.stop_tokens = frozenset(token for token in ends if token is not None)

        known = backend.get_vocab_size()
        size = max(self.vocab_size, known)
        self.definition: str = backend.to_str()
        """The tokenizer, as tokenizer.json has it."""
        self.trie = llguidance.LLTokenizer(self.definition, n_vocab=size, slices=[])
        # llguidance drops the byte 0xFF, its own marker. Ids past the tokenizer's are padding.
        self.token_bytes = [self.trie.decode_bytes([token]) or b"\xff" for token in range(known)]
        self.token_bytes += [b""] * (size - known)
        added = backend.get_added_tokens_decoder()
        for token, each in added.items():
            if self.token_bytes[token] == b"\xff":  # It is not spelled in byte-level characters.
                self.token_bytes[token] = each.content.encode()
        self.longest_token = max(map(len, self.token_bytes))

        self.special_tokens = frozenset(token for token, each in added.items() if each.special)
        self.markers = {v.content: token for token, v in added.items() if v.content in MARKERS}
        """The tokens for thinking and calling tools. To a grammar they are text."""
        self.silent_tokens = sorted(
            self.special_tokens - {*self.markers.values(), *self.stop_tokens}
        )
        """The special tokens that a grammar passes over."""

        # Sentencepiece starts every text with a space, which decoding takes away again.
        probe = self.encode("a", add_special_tokens=False)
        spelled = b"".join(self.token_bytes[token] for token in probe)
        self.is_sentencepiece = spelled == b" a" and backend.decode(probe) == "a"

        if chat_template:
            self._wrapped.chat_template = _read_template(chat_template)
        encode = partial(self.encode, add_special_tokens=False)
        self.chat = ChatTemplate(self._wrapped, encode) if self._has_template() else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            with self._lock:
                return self._wrapped.encode(
                    text, add_special_tokens=add_special_tokens, verbose=False
                )
        except ValueError as error:  # Code Llama's class takes only one <FILL_ME>.
            raise RequestError(f"The model's tokenizer refuses the prompt: {error}") from None

    def spell(self, token: int) -> str:
        """One token on its own, with escapes for the bytes of a partial character."""
        return self.token_bytes[token].decode(errors="backslashreplace")

    def name(self, token: int) -> str | None:
        """The vocabulary's own entry for a token, such as `Ġthe`."""
        return self._wrapped.backend_tokenizer.id_to_token(token)

    def _has_template(self) -> bool:
        template = self._wrapped.chat_template
        return "default" in template if isinstance(template, dict) else bool(template)


def _read_template(path: Path) -> str:
    try:
        source, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
        # transformers adds one tag of its own, which marks the assistant's text for training.
        plain = source.replace("endgeneration", "endwith").replace("generation", "with")
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"chat_template: {path}, line {error.lineno}: {error.message}") from None
    except (OSError, UnicodeError) as error:
        raise SetupError(f"chat_template: cannot read {path}: {error}") from None
    if "messages" not in source:
        raise SetupError(f"chat_template: {path} never uses `messages`, so it is no chat template")
    # Blank lines that an editor left after the last tag would end up in every prompt.
    return re.sub(r"%\}\s+\Z", "%}", source)
