"""The pod that a process is in, for `top` on a cluster's node. It asks neither the agent nor the API."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aliquot.host.root import read_text
from aliquot.monitor.snapshot import Container

_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
# systemd's cgroup names have underscores for a UID's dashes, and a static pod's UID has neither.
_POD_UID = re.compile(r"\bpod([0-9a-f_-]{32,36})\b")


class PodProcess(NamedTuple):
    """The pod, and if possible the container, that a process runs in."""

    pod_uid: str
    container: Container | None
    """None where the kubelet's logs may not be listed."""

    @property
    def tenant(self) -> str:
        """The tenant's ID, as the agent would give it."""
        return f"{self.pod_uid}_{self.container.name}" if self.container else self.pod_uid

    @property
    def name(self) -> str:
        if container := self.container:
            return f"{container.namespace}/{container.pod}/{container.name}"
        return f"pod {self.pod_uid}"


def pod_of(pid: int, root: Path = Path("/")) -> PodProcess | None:
    """None for a process outside pods, and for one of our own container, to which that is the machine."""
    cgroup = read_text(root / f"proc/{pid}/cgroup")
    container_id = _CONTAINER_ID.search(cgroup)
    if container_id is None or container_id[0] in read_text(root / "proc/self/cgroup"):
        return None
    # The kubelet links POD_NAMESPACE_CONTAINER-ID.log to NAMESPACE_POD_UID/CONTAINER/0.log.
    with suppress(OSError):
        for log in (root / "var/log/containers").glob(f"*_*_*-{container_id[0]}.log"):
            pod, namespace, container = log.name.rpartition("-")[0].split("_", 2)
            uid = log.readlink().parent.parent.name.rpartition("_")[2]
            return PodProcess(uid, Container(namespace, pod, container))
    found = _POD_UID.search(cgroup)
    return PodProcess(found[1].replace("_", "-"), None) if found else None
