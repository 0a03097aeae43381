"""Which runtime the kubelet uses. A machine may have several, and only that one is ours to touch."""

import re
import socket

from aliquot.host.machine import Machine
from aliquot.host.sockets import peer_pid
from aliquot.nodesetup.journal import Runtime
from aliquot.nodesetup.runtime.kubelet_flags import command_line, option, path_setting

_CONTAINERD = Runtime("containerd", "/run/containerd/containerd.sock", "/etc/containerd/config.toml")
_CRIO = Runtime("crio", "/run/crio/crio.sock", "/etc/crio/crio.conf.d/99-aliquot.conf")
_RANCHER_SOCKET = "/run/k3s/containerd/containerd.sock"
_RANCHER = tuple(
    Runtime(name, _RANCHER_SOCKET, f"/var/lib/rancher/{name}/agent/etc/containerd/config.toml")
    for name in ("k3s", "rke2")
)


def find_runtime(machine: Machine) -> Runtime | None:
    """None if the machine has none. The config of one that we do not know how to edit is empty."""
    endpoint = _kubelet_endpoint(machine)
    rancher = next((each for each in _RANCHER if machine.exists(each.config.rpartition("/")[0])), None)
    if endpoint is None:
        if rancher:
            return rancher
        has_containerd = machine.exists("/etc/containerd") or machine.has_program("containerd")
        if machine.exists(_CRIO.socket) or (machine.exists("/etc/crio") and not has_containerd):
            return _CRIO
        endpoint = _CONTAINERD.socket if has_containerd else None
    if endpoint is None:
        return None
    if "crio" in endpoint:
        return Runtime(_CRIO.name, endpoint, _CRIO.config)
    if rancher and endpoint == rancher.socket:
        return rancher
    if re.search("k0s|k3s|snap|docker", endpoint):
        return Runtime("other", endpoint, "")
    config = None
    if machine.live and (pid := listener(machine, endpoint)):
        config = option(command_line(machine, str(pid)), "--config", "-c")
    return Runtime(_CONTAINERD.name, endpoint, config or _CONTAINERD.config)


def listener(machine: Machine, socket_path: str) -> int | None:
    """The process that answers at a socket."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(5)
        try:
            connection.connect(str(machine.path(socket_path)))
        except OSError:
            return None
        return peer_pid(connection) or None


def _kubelet_endpoint(machine: Machine) -> str | None:
    endpoint = path_setting(machine, "container-runtime-endpoint", "containerRuntimeEndpoint")
    return endpoint and re.sub("^/var/run/", "/run/", endpoint)
