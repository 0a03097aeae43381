"""The small files by which an agent tells its successor what it knew."""

import logging
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from aliquot.host.root import replace_file

T = TypeVar("T")
log = logging.getLogger(__name__)

VERSION = 1


class _Envelope(msgspec.Struct):
    version: int
    content: msgspec.Raw


class Stored(Generic[T]):
    """Neither reading nor writing raises: a node must serve its GPUs with a full disk too."""

    def __init__(self, path: Path, model: type[T]) -> None:
        self._path = path
        self._model = model
        self._saved = b""

    def load(self) -> T | None:
        try:
            envelope = msgspec.json.decode(self._path.read_bytes(), type=_Envelope)
            if envelope.version <= VERSION:
                return msgspec.json.decode(envelope.content, type=self._model)
            log.warning("starting without %s: a newer release wrote it", self._path)
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError) as error:
            log.warning("starting without %s: %s", self._path, error)
        return None

    def save(self, value: T) -> None:
        encoded = msgspec.json.encode({"version": VERSION, "content": value})
        if encoded != self._saved:
            self._saved = encoded
            try:
                replace_file(self._path, encoded)
            except OSError as error:
                log.warning("cannot save %s: %s", self._path, error)
