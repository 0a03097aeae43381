"""Which pods and containers still have a process on the node."""

import re
from collections.abc import Collection
from pathlib import Path

from aliquot.host.root import read_text

_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
# The dashes of a pod's UID are underscores under systemd's cgroup driver.
_POD_UID = re.compile(r"(?<=pod)[0-9a-f_-]{32,36}")


def containers_of(process: Path) -> list[str]:
    """The container IDs in the cgroups of the process with that /proc folder."""
    return _CONTAINER_ID.findall(read_text(process / "cgroup"))


def _owners_of(process: Path) -> set[str]:
    groups = read_text(process / "cgroup")
    return {*_CONTAINER_ID.findall(groups), *(uid.replace("_", "-") for uid in _POD_UID.findall(groups))}


class Processes:
    """Finds processes by their cgroup, which a container can neither leave nor disguise."""

    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._found: dict[str, Path] = {}

    def find(self, owners: Collection[str]) -> dict[str, Path]:
        """The /proc folder of one process of each of these pod UIDs and container IDs that has any.

        All processes are gone through only if one from the last call has ended, or an owner is new.
        """
        found = {owner: self._found[owner] for owner in owners if owner in self._found}
        if len(found) < len(owners) or any(owner not in _owners_of(found[owner]) for owner in found):
            # The lowest PID comes last and wins. It is most likely the one that lasts.
            listed = sorted(self._proc.glob("[0-9]*"), key=lambda process: -int(process.name))
            found = {owner: process for process in listed for owner in _owners_of(process) if owner in owners}
        self._found = found
        return found
