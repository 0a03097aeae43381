"""A machine's files and programs. Node set-up reads and changes nothing in any other way."""

import contextlib
import os
import posixpath
import stat
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from aliquot.core.errors import AliquotError
from aliquot.host import linux
from aliquot.host.root import Root

PRIVATE = 0o600
"""The mode of a file that holds credentials."""

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PASSED_ON = ("HOME", "http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_SELINUX_LABEL = "security.selinux"
_HEAVY_SECONDS = 3600
"""Long enough to fetch a driver and build its module."""
_OWN_SCOPE = ("systemd-run", "--scope", "--quiet", "--collect", "--description=Aliquot node set-up", "--")


class HostError(AliquotError):
    """A check refused a change, or the change failed."""


@dataclass(frozen=True)
class Machine:
    """A running machine or an unpacked image. Failures raise `HostError`."""

    root: Path
    """Where its `/` is mounted for this process."""
    live: bool
    """False for a tree that is not running: its files change, and nothing is loaded or restarted."""
    sysfs: Path
    assumed: dict[str, str | None] = field(default_factory=dict, compare=False, repr=False, kw_only=True)
    """For planning: these files read as if they had this text. None stands for a removed file."""

    @classmethod
    def seen_at(cls, root: Path, sysfs: Path) -> "Machine":
        """For use in a pod. The tree is live only if it is the root of PID 1, where programs would run."""
        try:
            return cls(root, root.samefile("/proc/1/root"), sysfs)
        except OSError:
            return cls(root, False, sysfs)

    def path(self, name: str) -> Path:
        """Where we find the machine's file `name`. Links are followed as the machine would, inside `root`."""
        return Root(self.root) / name

    def assuming(self, files: Mapping[str, str | None]) -> "Machine":
        return replace(self, assumed={**self.assumed, **files})

    def matching(self, pattern: str) -> list[str]:
        """The files that fit a pattern with wildcards in its last part, in the order of their names."""
        folder, name = posixpath.split(pattern)
        found = self.path(folder).glob(name) if name else ()
        files = {f"{folder}/{file.name}" for file in found}
        files |= {
            each for each in self.assumed if posixpath.dirname(each) == folder and fnmatchcase(each, pattern)
        }
        present = (each for each in files if self.exists(each) and not self.path(each).is_dir())
        return sorted(each for each in present if not each.endswith("~"))

    def exists(self, name: str) -> bool:
        if name in self.assumed:
            return self.assumed[name] is not None
        return os.path.exists(self.path(name))  # noqa: PTH110 (never raises)

    def read(self, name: str) -> str | None:
        """The file's text, which `write` turns back into the same bytes. None if there is no such file."""
        if name in self.assumed:
            return self.assumed[name]
        try:
            return self.path(name).read_bytes().decode(errors="surrogateescape")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            hint = ": run this as root" if isinstance(error, PermissionError) else ""
            raise HostError(f"cannot read {name}: {error.strerror}{hint}") from error

    def write(self, name: str, text: str | None, mode: int = 0o644) -> None:
        """Replaces the file in one step, or removes it for None. An old file's owner and mode are kept."""
        path = self.path(name)
        # Every tool that scans these folders skips a name that ends in ~.
        staged = path.with_name(f".{path.name}.aliquot~")
        try:
            staged.unlink(missing_ok=True)
            if text is None:
                path.unlink(missing_ok=True)
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                _stage(folder, staged, text.encode(errors="surrogateescape"), path, mode)
                staged.replace(path)
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise HostError(f"cannot write {name}: {error.strerror}") from error

    def mode_of(self, name: str) -> int | None:
        """None if there is no such file."""
        try:
            return stat.S_IMODE(self.path(name).stat().st_mode)
        except OSError:
            return None

    def set_mode(self, name: str, mode: int) -> None:
        try:
            self.path(name).chmod(mode)
        except OSError as error:
            raise HostError(f"cannot change the mode of {name}: {error.strerror}") from error

    def find_program(self, name: str) -> str | None:
        places = [name] if "/" in name else [f"{folder}/{name}" for folder in _SYSTEM_PATH.split(":")]
        return next(
            (each for each in places if os.access(path := self.path(each), os.X_OK) and path.is_file()), None
        )

    def has_program(self, name: str) -> bool:
        return self.find_program(name) is not None

    def has_systemd(self) -> bool:
        return self.exists("/run/systemd/system")

    def attempt(
        self,
        *command: str,
        timeout: float = 120,
        environment: Mapping[str, str] | None = None,
        heavy: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a program without a shell. Unless `live`, it is our own, and must be pointed at `root`.

        A `heavy` one has an hour, and runs outside our pod's cgroup. The pod's memory limit is too small
        to build a module, and the pod's end must not interrupt an installation.
        """
        timeout = _HEAVY_SECONDS if heavy else timeout
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        variables |= {"PATH": _SYSTEM_PATH, "LC_ALL": "C", **(environment or {})}
        prefix: tuple[str, ...] = ()
        if not self.live:
            variables["SYSTEMD_OFFLINE"] = "1"
        elif self.root != Path("/"):
            if not Machine.seen_at(self.root, self.sysfs).live:
                raise HostError(f"{self.root} is not the root of the running machine")
            prefix = ("nsenter", "--target", "1", "--mount", "--net", "--uts", "--ipc", "--")
            if heavy and self.has_systemd() and self.attempt(*_OWN_SCOPE, "true").returncode == 0:
                prefix += _OWN_SCOPE
        try:
            return subprocess.run(
                [*prefix, *command],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=variables,
                cwd="/",
                timeout=timeout,
                check=False,
            )
        except FileNotFoundError as error:
            raise HostError(f"{error.filename} is not installed") from error
        except subprocess.TimeoutExpired as error:
            raise HostError(f"{command[0]} did not finish in {timeout:.0f} s") from error

    def run(self, *command: str, timeout: float = 120, heavy: bool = False) -> str:
        """Like `attempt`, but returns the output and raises if the program fails."""
        return checked(self.attempt(*command, timeout=timeout, heavy=heavy), f"{command[0]} failed")

    def unit_is(self, state: str, unit: str) -> bool:
        """Asks the running systemd whether a unit is `active`, `enabled` or `failed`."""
        return self.attempt("systemctl", f"is-{state}", "--quiet", unit).returncode == 0

    def os_release(self) -> dict[str, str]:
        lines = (self.read("/etc/os-release") or self.read("/usr/lib/os-release") or "").splitlines()
        pairs = (line.strip().partition("=") for line in lines if not line.lstrip().startswith("#"))
        return {key: value.strip("\"'") for key, equals, value in pairs if equals}

    def is_like(self, *distributions: str) -> bool:
        """Whether the system is one of these, or derives from one."""
        release = self.os_release()
        return not {release.get("ID"), *release.get("ID_LIKE", "").split()}.isdisjoint(distributions)

    def kernel_releases(self) -> list[str]:
        """The running kernel's release. For an image, the installed releases, or else our own."""
        if release := self.read("/proc/sys/kernel/osrelease"):
            return [release.strip()]
        installed = [folder.parent.name for folder in self.path("/lib/modules").glob("*/modules.dep")]
        return sorted(installed) or [os.uname().release]


def checked(result: subprocess.CompletedProcess[str], failure: str) -> str:
    """The program's output. If it failed, this raises with `failure` and the end of that output."""
    if result.returncode != 0:
        raise HostError(f"{failure}: {output_tail(result)}")
    return result.stdout


def output_tail(result: subprocess.CompletedProcess[str]) -> str:
    """The end of a program's output, where it says what went wrong."""
    lines = [*result.stdout.splitlines()[-6:], *result.stderr.splitlines()[-8:]]
    return " / ".join(filter(None, map(str.strip, lines))) or f"status {result.returncode}"


def _stage(folder: int, staged: Path, content: bytes, old: Path, mode: int) -> None:
    """Where the file system allows it, the new file has no name at all until it is complete."""
    try:
        descriptor, nameless = os.open(".", linux.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder), True
    except OSError:
        descriptor, nameless = os.open(staged, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), False
    with open(descriptor, "wb") as file:  # noqa: PTH123
        file.write(content)
        file.flush()
        if old.exists():
            status = old.stat()
            # A file that holds credentials stays private, whatever was there before.
            mode = mode if mode == PRIVATE else stat.S_IMODE(status.st_mode)
            os.fchown(descriptor, status.st_uid, status.st_gid)
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, _SELINUX_LABEL, os.getxattr(old, _SELINUX_LABEL))
        os.fchmod(descriptor, mode)
        os.fsync(descriptor)
        if nameless:
            os.link(f"/proc/self/fd/{descriptor}", staged.name, dst_dir_fd=folder)
