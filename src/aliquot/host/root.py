"""Another system's file tree, seen from outside: the host's from a pod, or a driver container's."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_MOST_LINKS = 40


@dataclass(frozen=True)
class Root:
    """A folder that is treated as `/`. Symbolic links and `..` are resolved inside it."""

    folder: Path = Path("/")

    def resolve(self, path: str | PurePosixPath) -> PurePosixPath:
        """`path` without links, as that system would follow them. It need not exist."""
        return PurePosixPath("/", *self._resolve(path))

    def _resolve(self, path: str | PurePosixPath) -> list[str]:
        """Avoids pathlib, which is several times slower: starting a container takes dozens of calls."""
        pending, links, top = str(path).split("/"), 0, str(self.folder).rstrip("/")
        resolved: list[str] = []
        while pending:
            part = pending.pop(0)
            if part == "..":
                del resolved[-1:]
            elif part not in ("", "."):
                here = "/".join((top, *resolved, part))
                if links < _MOST_LINKS and os.path.islink(here):  # noqa: PTH114 - this one never raises
                    links += 1
                    target = os.readlink(here)  # noqa: PTH115
                    pending[:0] = target.split("/")
                    resolved = [] if target.startswith("/") else resolved
                else:
                    resolved.append(part)
        return resolved

    def __truediv__(self, path: str | PurePosixPath) -> Path:
        """Where we can open that system's `path`."""
        return self.folder / "/".join(self._resolve(path))

    def text(self, path: str) -> str:
        """Empty if there is no such file."""
        return read_text(self / path)


def read_text(path: Path) -> str:
    """Empty if the file cannot be read, as happens to those in /sys and /proc at any time."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def replace_file(path: Path, content: bytes, mode: int = 0o644) -> bool:
    """Readers see the old content or the new, never a part. Returns whether anything had to change."""
    if path.is_file() and path.read_bytes() == content:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.tmp")
    with scratch.open("wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)
    return True
