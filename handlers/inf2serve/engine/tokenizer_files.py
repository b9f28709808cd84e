"""Loads tokenizer files, whichever version of transformers wrote them and whichever reads them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from tokenizers.pre_tokenizers import Metaspace

from inf2serve.errors import SetupError

CONFIG, TOKEN_MAP = "tokenizer_config.json", "special_tokens_map.json"
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
IS_VERSION_4 = transformers.__version__.startswith("4.")


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer for the files in `folder`, which are left as they are."""
    try:
        settings = {name: _read(folder / name) for name in (CONFIG, TOKEN_MAP)}
        config = settings[CONFIG]
        _mend_first_llama(config, settings[TOKEN_MAP])
        if IS_VERSION_4 and "backend" in config:
            _mend_for_version_4(config)
        with tempfile.TemporaryDirectory(prefix="inf2serve-tokenizer-") as scratch:
            for path in folder.iterdir():
                if path.name in settings:
                    Path(scratch, path.name).write_text(json.dumps(settings[path.name]))
                else:
                    Path(scratch, path.name).symlink_to(path.absolute())
            tokenizer = _loader(folder, config).from_pretrained(scratch, trust_remote_code=False)
        if fills_in(tokenizer):
            _mend_code_llama(tokenizer)
        return tokenizer
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise SetupError(f"Cannot load the tokenizer in {folder}: {error}") from error


def fills_in(tokenizer: Any) -> bool:
    """Whether it is Code Llama's class, which alters its backend to encode a `<FILL_ME>`."""
    return hasattr(tokenizer, "set_infilling_processor")


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from None


def _mend_first_llama(config: dict[str, Any], token_map: dict[str, Any]) -> None:
    """LLaMA was converted in 2023 with blank special tokens, and under another class name."""
    if config.get("tokenizer_class") == "LLaMATokenizer":
        config["tokenizer_class"] = "LlamaTokenizer"
    if str(config.get("tokenizer_class")).startswith("LlamaTokenizer"):
        for entries in (config, token_map):
            for name, usual in LLAMA_TOKENS.items():
                token = entries.get(name)
                if (token.get("content") if isinstance(token, dict) else token) == "":
                    entries[name] = usual
                    # Version 5 adds no BOS unless it is told to.
                    config.setdefault("add_bos_token", True)


def _mend_for_version_4(config: dict[str, Any]) -> None:
    """Version 5 keeps the whole encoding in tokenizer.json, and drops it from the config.

    Version 4's classes would put their own defaults back, so the class that adds nothing reads
    it. Only Code Llama's has a step of its own, for filling in the middle.
    """
    if config.get("tokenizer_class") != "CodeLlamaTokenizer":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if config.get("add_prefix_space") is None or config["tokenizer_class"].startswith("Code"):
        config.pop("add_prefix_space", None)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")


def _mend_code_llama(tokenizer: Any) -> None:
    """Starts the backend in the state that each `<FILL_ME>` leaves it in, which is sentencepiece's.

    Version 5 starts it in another, so one such prompt would change the ids of all later ones.
    Its pre-tokenizer would also put a space before the text that follows the gap.
    """
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.pre_tokenizer, Metaspace):
        if backend.pre_tokenizer.prepend_scheme == "never":
            raise ValueError(f"Code Llama needs add_prefix_space: true, in {CONFIG}")
        backend.pre_tokenizer = None
    tokenizer.set_infilling_processor(reset=True)


def _loader(folder: Path, config: dict[str, Any]) -> Any:
    """Given only a sentencepiece model, AutoTokenizer 5.0 passes over the class and its options."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    is_llama = name in ("LlamaTokenizer", "CodeLlamaTokenizer")
    if is_llama and not IS_VERSION_4 and not (folder / "tokenizer.json").exists():
        return getattr(transformers, name)
    return transformers.AutoTokenizer
