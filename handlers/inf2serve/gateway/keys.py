"""API keys, and the tenant that each one stands for."""

import asyncio
import hashlib
import logging
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

import webencodings

from inf2serve.errors import SetupError
from inf2serve.protocols.admission import wrong_key

logger = logging.getLogger(__name__)

POLL_S = 0.5
ENTRY = re.compile(r"""([\w.@-]+)\s+(?:"([!#-~]+)"|'([!-&(-~]+)'|((?!["'#])[!-~]+))(?:\s+#.*)?""")
"""A name and a key, which may be in quotes, and perhaps a comment."""


class Tenant(NamedTuple):
    name: str
    """For logs, metrics and a fair share of the queue. Two keys may have one name."""
    scope: str
    """Differs for every key. Prompts share a cached prefix only within one scope."""


NOBODY = Tenant("", "")
"""Every caller of a server that has no keys."""


class Keys:
    """The key from the environment, which is named `default`, and those in a file."""

    def __init__(self, key: str, file: Path | None) -> None:
        self._file, self._is_required = file, bool(key or file)
        self._salt = secrets.token_bytes(16)
        self._fixed = {key: "default"} if key else {}
        self._text = _read(file) if file else ""
        self._use(self._text)
        if file and not self._tenants:
            raise SetupError(f"{file} has no keys; put a name and a key on each line")

    def find(self, offered: Iterable[str]) -> Tenant | None:
        """Keys are compared by their digests, so the time taken tells nothing about them."""
        if not self._is_required:
            return NOBODY
        return next(filter(None, map(self._tenants.get, map(self._digest, offered))), None)

    def require(self, offered: Iterable[str]) -> Tenant:
        if tenant := self.find(offered):
            return tenant
        raise wrong_key()

    async def follow(self, file: Path) -> NoReturn:
        """Take up each change once two reads agree, so that no half-written key is ever valid."""
        previous, complaint = self._text, ""
        while True:
            await asyncio.sleep(POLL_S)
            try:
                text = await asyncio.to_thread(_read, file)
                is_settled, previous = text == previous, text
                if is_settled and text != self._text:
                    self._use(text)
                    logger.info("Read %d key(s) from %s", len(self._tenants), file)
            except SetupError as error:
                if complaint != str(error):
                    logger.error("%s. The earlier keys stay in force", error)
                complaint = str(error)
            else:
                complaint = ""

    def _use(self, text: str) -> None:
        names = self._fixed | _parse(text, self._file)
        scopes = {self._digest(key): name for key, name in names.items()}
        self._text = text
        self._tenants = {scope: Tenant(name, scope) for scope, name in scopes.items()}

    def _digest(self, key: str) -> str:
        data = key.encode(errors="surrogateescape")
        return hashlib.blake2s(data, key=self._salt, digest_size=16).hexdigest()


def _read(file: Path) -> str:
    try:
        return webencodings.decode(file.read_bytes(), "utf-8", errors="strict")[0]
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"Cannot read {file}: save it as UTF-8") from None


def _parse(text: str, file: Path | None) -> dict[str, str]:
    """The name of each key. No message quotes a line, since it may hold a key."""
    names: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (entry := ENTRY.fullmatch(line)):
            raise SetupError(
                f"{file}, line {number}: write a name (letters, digits and .@_-), a space, "
                "and a key (ASCII, without spaces)"
            )
        name, key = filter(None, entry.groups())
        if names.setdefault(key, name) != name:
            raise SetupError(f"{file}, line {number}: this key already belongs to {names[key]}")
    return names
