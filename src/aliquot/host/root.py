"""Another system's file tree, seen from outside: the host's from a pod, or a driver container's."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_MOST_LINKS = 40


@dataclass(frozen=True)
class Root:
    folder: Path = Path("/")

    def resolve(self, path: str | PurePosixPath) -> PurePosixPath:
        """`path` without links, as that system would follow them. It need not exist."""
        pending, resolved, links = list(PurePosixPath("/", path).parts[1:]), PurePosixPath("/"), 0
        while pending:
            part = pending.pop(0)
            step = resolved.parent if part == ".." else resolved / part
            here = self.folder / step.relative_to("/")
            if links < _MOST_LINKS and os.path.islink(here):  # noqa: PTH114 - this one never raises
                links += 1
                pending[:0] = PurePosixPath(resolved, here.readlink()).parts[1:]
                resolved = PurePosixPath("/")
            else:
                resolved = step
        return resolved

    def __truediv__(self, path: str | PurePosixPath) -> Path:
        """Where we can open that system's `path`."""
        return self.folder / self.resolve(path).relative_to("/")

    def text(self, path: str) -> str:
        """Empty if there is no such file."""
        try:
            return (self / path).read_text(errors="replace")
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


def identity(path: Path) -> tuple[int, int] | None:
    """Differs for a file that was made anew, even if it got its old inode back."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
