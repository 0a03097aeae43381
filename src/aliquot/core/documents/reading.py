"""Files as people save them, to documents."""

import codecs
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from aliquot.core.documents.document import Document
from aliquot.core.documents.nodes import Budget, Node
from aliquot.core.documents.syntax import parse
from aliquot.core.errors import InputError

MAX_BYTES = 4 << 20

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A quote after the mark may close a text, and then this is no comment. The group keeps what has been
# looked at, so that no line is searched twice.
_COMMENT = re.compile(rb"""(?m)#(?<![^ \t\n]#)(?:[^\r\n"']*$|(?<=(#))([^\r\n"']*))""")


def read_file(path: Path | str) -> list[Document]:
    """The documents in a file, or on standard input for `-`."""
    if str(path) == "-":
        return read_documents(sys.stdin.buffer.read(MAX_BYTES + 1), "standard input")
    try:
        with Path(path).open("rb") as file:
            return read_documents(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_documents(content: bytes | str, source: str, *, allow_empty: bool = False) -> list[Document]:
    """Every document in YAML or JSON `content`, which messages will call `source`.

    A list of objects gives its items, and a ConfigMap gives what its keys hold.
    """
    if len(content) > MAX_BYTES:
        raise InputError(f"{source} is larger than {MAX_BYTES >> 20} MiB: is it the right file?")
    text = _tidy(content if isinstance(content, str) else _decode(content, source))
    budget = Budget()
    documents = [each for node in parse(text, source, budget) for each in _unwrap(node, source, budget)]
    if not documents and not allow_empty:
        raise InputError(f"{source} is empty: it holds no YAML or JSON document")
    return documents


def decode_text(content: bytes, source: str) -> str:
    """Any text file, whatever its encoding and line ends."""
    return _tidy(_decode(content, source))


def _decode(content: bytes, source: str) -> str:
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), None)
    if encoding is None and 0 in content[:2] and any(content[:2]):
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding is None:
            # A legacy code page does no harm in comments, and anywhere else we would have to guess it.
            bare = b"".join(filter(None, _COMMENT.split(content.replace(b"\r\n", b"\n"))))
            if bare.isascii():
                return bare.decode()
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: this is not UTF-8 text: save the file as UTF-8") from error


def _tidy(text: str) -> str:
    """One kind of line end, and no marks from files that were joined or ended the DOS way."""
    if "\r" in text:
        text = re.sub(r"\r(?<!\r\r)\r*\n", "\n", text).replace("\r", "\n")
    if "\ufeff" in text:
        text = re.sub(r"(?m)^\ufeff+", "", text)
    text = text.rstrip("\x1a")
    return re.sub(r"(?m)^ *\t[ \t]*$", "", text) if "\t" in text else text


def _unwrap(node: Node, source: str, budget: Budget) -> Iterator[Document]:
    if node.value is None:
        return
    if isinstance(node.value, list):
        for item in node.value:
            yield from _unwrap(item, source, budget)
        return
    document = _document(node, source)
    if (document.kind or "").endswith("List") and (items := document.node("items")):
        yield from _unwrap(items, source, budget)
    elif document.kind == "ConfigMap":
        yield from _config_map_entries(document, budget)
    else:
        yield document


def _config_map_entries(config_map: Document, budget: Budget) -> Iterator[Document]:
    data = config_map.node("data")
    if data is None or not isinstance(data.value, dict) or not data.value:
        raise config_map.error((), "this ConfigMap has no keys under 'data'")
    for key, entry in data.value.items():
        if not isinstance(entry.value, str):
            raise config_map.error(("data", key), f"must be text: write '{key}: |' and indent it below")
        if entry.text_line is not None:
            source, first_line = config_map.source, entry.text_line
        else:
            source, first_line = f"{config_map.source}[{key}]", 1
        nodes = parse(_tidy(entry.value), source, budget, first_line)
        for node in [node for node in nodes if node.value is not None] or [Node({}, first_line)]:
            yield _document(node, source, key)


def _document(node: Node, source: str, key: str | None = None) -> Document:
    document = Document(node, source, key)
    if not isinstance(node.value, dict):
        raise document.error((), "expected 'key: value' lines or a JSON object, with a space after a colon")
    return document
