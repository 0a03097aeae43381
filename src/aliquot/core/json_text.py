"""JSON that another program wrote."""

from typing import TypeVar

import msgspec

T = TypeVar("T")


def decode_json(text: bytes | str, model: type[T]) -> T:
    """Raises msgspec.DecodeError for every fault of the text, which msgspec itself does not."""
    try:
        return msgspec.json.decode(text, type=model)
    except RecursionError:
        raise msgspec.DecodeError("JSON is nested too deeply") from None
    except UnicodeError as error:
        raise msgspec.DecodeError(f"JSON is not UTF-8: {error}") from None
