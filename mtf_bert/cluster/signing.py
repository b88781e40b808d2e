"""Messages that only those who know a job's secret can have written."""

import hashlib
import hmac
import json
from typing import Any

_SIGNATURE_LENGTH = 64


class Unsigned(Exception):
    """A message was not signed with the secret, or was signed for another use."""


def _signature(secret: bytes, use: str, text: str) -> str:
    return hmac.new(secret, json.dumps([use, text]).encode(), hashlib.sha256).hexdigest()


def signed(secret: bytes, use: str, value: Any) -> str:
    text = json.dumps(value)
    return _signature(secret, use, text) + text


def verified(secret: bytes, use: str, message: str) -> Any:
    signature, text = message[:_SIGNATURE_LENGTH], message[_SIGNATURE_LENGTH:]
    if not hmac.compare_digest(signature.encode(errors="replace"), _signature(secret, use, text).encode()):
        raise Unsigned
    return json.loads(text)
