"""Checking API keys, and giving each key its own namespace in the prefix cache."""

import functools
import hashlib
import hmac
import logging
import secrets
from collections.abc import Iterable, Mapping

from filelock import FileLock

from llamabind.errors import InvalidInputError
from llamabind.files.storage import cache_root, replacing
from llamabind.protocols.problems import Problem

_SECRET_BYTES = 32


class ApiKeys:
    """The keys that a server accepts. With no keys, this object is false and anyone may call."""

    def __init__(self, given: str | Iterable[str] | None) -> None:
        keys = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if given is not None and not (keys and all(map(_is_well_formed, keys))):
            raise InvalidInputError(
                "api_keys must hold at least one key, and each must be ASCII with no spaces. "
                "Pass None for a server that needs no key."
            )
        self._digests = [_digest(key) for key in keys if key]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def caller(self, headers: Mapping[str, str]) -> str | bool:
        """Return the `cache=` value for the key in these headers. A missing or wrong key raises a 401."""
        if not self._digests:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        key = headers.get("x-api-key") or (bearer.strip() if scheme.lower() == "bearer" else "")
        digest = _digest(key)
        if not sum(hmac.compare_digest(digest, known) for known in self._digests):
            raise Problem(401, "The API key is missing or wrong.", "invalid_api_key")
        return hmac.new(self._secret, digest, "sha256").hexdigest()

    @functools.cached_property
    def _secret(self) -> bytes:
        """Saved prefixes store their namespace. This secret stops a reader from testing guessed keys against it."""
        path = cache_root() / "api-key-secret-v1"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock"), mode=0o600):
                if not path.exists() or path.stat().st_size != _SECRET_BYTES:
                    with replacing(path, 0o600) as scratch:
                        scratch.write_bytes(secrets.token_bytes(_SECRET_BYTES))
                return path.read_bytes()
        except OSError as error:
            logging.getLogger("llamabind.server").info(
                "Prefixes that are cached for an API key will not be reused after a restart: %s. "
                "Set LLAMABIND_CACHE to a folder that the server can write to.",
                error,
            )
            return secrets.token_bytes(_SECRET_BYTES)


def _is_well_formed(key: object) -> bool:
    return isinstance(key, str) and key.isascii() and key.split() == [key]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode("latin-1")).digest()
