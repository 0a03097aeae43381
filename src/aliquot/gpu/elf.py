"""The name by which the loader knows a shared library."""

import mmap
import struct
from pathlib import Path

_LOAD, _DYNAMIC = 1, 2
_STRING_TABLE, _SONAME = 5, 14
_LITTLE_ENDIAN_64_BIT = b"\x7fELF\x02\x01"


def soname(path: Path) -> str | None:
    """None unless this is a 64-bit library. One that states no name goes by its file's."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            return (_stated_name(image) or path.name) if image[:6] == _LITTLE_ENDIAN_64_BIT else None
    except (OSError, ValueError, OverflowError, struct.error):
        return None


def _stated_name(image: mmap.mmap) -> str | None:
    table, size, count = struct.unpack_from("<Q14xHH", image, 32)
    segments = [struct.unpack_from("<I4xQQ8xQ", image, table + index * size) for index in range(count)]
    tags: dict[int, int] = {}
    for kind, offset, _, length in segments:
        if kind == _DYNAMIC:
            tags = dict(struct.iter_unpack("<qQ", image[offset : offset + length]))
    if _STRING_TABLE not in tags or _SONAME not in tags:
        return None
    for kind, offset, address, length in segments:
        if kind == _LOAD and address <= tags[_STRING_TABLE] < address + length:
            start = offset + tags[_STRING_TABLE] - address + tags[_SONAME]
            return Path(image[start : start + 256].partition(b"\0")[0].decode()).name
    return None
