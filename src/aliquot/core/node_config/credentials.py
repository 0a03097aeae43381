"""Keeping credentials out of everything that is shown."""

import re
from collections.abc import Iterable
from urllib.parse import quote

HIDDEN = "***"

# The second form is an address that a message has cut short before its @.
_IN_ADDRESS = re.compile(r"(?<=://)(\S*@|[^\s/]*\.\.\.(?='))")
_IN_SETTING = re.compile(r"(?im)^([-+ ]?\s*(?:password|username|auth|identitytoken)\s*=\s*).+$")
_IN_NETRC = re.compile(r"(?m)^([-+ ]?machine \S+ login ).+$")


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without the given secrets, nor what looks like one in an address or a config file."""
    text = _IN_ADDRESS.sub(f"{HIDDEN}@", text)
    text = _IN_NETRC.sub(rf"\1{HIDDEN}", _IN_SETTING.sub(rf"\1{HIDDEN}", text))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, HIDDEN).replace(quote(secret, safe=""), HIDDEN)
    return text
