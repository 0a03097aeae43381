"""Serving one resource to the kubelet, and staying registered with it."""

import asyncio
import hashlib
import logging
import os
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import grpc

from aliquot.core.errors import AliquotError
from aliquot.core.problems import Pending, Problem
from aliquot.host.identity import identity
from aliquot.kubelet.cri import CHANNEL_OPTIONS
from aliquot.kubelet.protos import deviceplugin_pb2 as api
from aliquot.kubelet.protos import deviceplugin_pb2_grpc as services

T = TypeVar("T")
log = logging.getLogger(__name__)

LOOK_SECONDS = 0.2
_REGISTER_SECONDS = 10
_OPTIONS = api.Options(pre_start_required=True, get_preferred_allocation_available=True)
_START_KUBELET = "start the kubelet, and see that its log names this folder"
# NVIDIA's plugin and its forks, its first releases, and GKE's.
_GPU_RIVALS = r"nvidia(-gpu|GPU.*)?\.sock"
REMOVE_RIVAL = (
    "remove the other plugin from this node; "
    "on GKE, give the node pool the label gke-no-default-nvidia-gpu-device-plugin=true"
)
UNREGISTERED = Pending("not registered yet")

_Context = grpc.aio.ServicerContext[Any, Any]
Prepare = Callable[[str, list[str]], Awaitable[None]]


class Device(NamedTuple):
    """One unit of a resource, as the kubelet is told of it."""

    id: str
    healthy: bool
    numa_node: int | None = None
    stand_in: bool = False
    """Whether it is listed only because a pod has it, and stands for no room."""


class Handover(NamedTuple):
    """What a container is given without CDI."""

    variables: dict[str, str]
    device_files: tuple[str, ...]


class Allocator(Protocol):
    """The decisions behind a resource. An `AliquotError` goes to the kubelet, which shows it on the pod."""

    prepare: Prepare
    """Called with the resource and the IDs before every start of a container. The kubelet retries errors."""

    async def prefer(self, resource: str, available: list[str], required: list[str], count: int) -> list[str]:
        """Which devices the next container should get."""

    async def allocate(self, resource: str, ids: list[str]) -> list[str] | Handover:
        """The CDI names for these devices, or what stands for them. An error ends the pod for good."""


class DevicePlugin:
    """The gRPC server for one resource. It registers with each new kubelet, and yields to a rival."""

    def __init__(self, folder: Path, resource: str, allocator: Allocator) -> None:
        name = resource.partition("/")[2]
        self.resource = resource
        self.problem: Problem | None = UNREGISTERED
        """Why the kubelet is not using us, if it is not."""
        self._folder = folder
        # A socket's path has 107 bytes at most, and a card's name can be long.
        short = name if len(name) <= 32 else hashlib.sha256(name.encode()).hexdigest()[:32]
        self._socket = folder / f"aliquot-{short}.sock"
        self._rival_names = _GPU_RIVALS if name == "gpu" else re.escape(f"nvidia-{name}.sock")
        self._allocator = allocator
        self._devices: Sequence[Device] = ()
        self._changed = asyncio.Event()
        self._streams = 0

    def offer(self, devices: Sequence[Device]) -> None:
        if devices != self._devices:
            self._devices = devices
            self._changed.set()
            self._changed = asyncio.Event()

    async def run(self) -> None:
        """Pods that arrive while no plugin is registered fail for good, so no time is lost in backoff."""
        while True:
            if rival := self._rival():
                self.problem = rival
            elif (kubelet := identity(self._folder / "kubelet.sock")) is None:
                self.problem = Problem(f"there is no kubelet.sock in {self._folder}", _START_KUBELET)
            else:
                await self._serve(kubelet)
            await asyncio.sleep(LOOK_SECONDS)

    def _rival(self) -> Problem | None:
        for name in rival_sockets(self._folder, self._rival_names):
            return Problem(f"another device plugin serves {self.resource} at {name}", REMOVE_RIVAL)
        return None

    async def _serve(self, kubelet: object) -> None:
        server = grpc.aio.server()
        services.add_DevicePluginServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        try:
            self._socket.unlink(missing_ok=True)
            server.add_insecure_port(f"unix:{self._socket}")
            await server.start()
            await self._register()
            log.info("registered %s with the kubelet", self.resource)
            await self._while_registered(kubelet)
            self.problem = Pending("the kubelet has gone away")
        except grpc.aio.AioRpcError as error:
            message = f"cannot register {self.resource} with the kubelet: {error.details()}"
            is_down = error.code() is grpc.StatusCode.UNAVAILABLE
            self.problem = Problem(message, _START_KUBELET) if is_down else Pending(message)
        except (OSError, RuntimeError) as error:
            self.problem = Pending(f"cannot register {self.resource} with the kubelet: {error}")
        finally:
            await server.stop(None)

    async def _register(self) -> None:
        request = api.RegisterRequest(
            version="v1beta1", endpoint=self._socket.name, resource_name=self.resource, options=_OPTIONS
        )
        async with grpc.aio.insecure_channel(f"unix:{self._folder}/kubelet.sock", CHANNEL_OPTIONS) as channel:
            stub = services.RegistrationStub(channel)  # type: ignore[no-untyped-call]
            await stub.Register(request, timeout=_REGISTER_SECONDS)

    async def _while_registered(self, kubelet: object) -> None:
        """A kubelet that starts deletes every plugin's socket and makes a new one of its own."""
        clock = asyncio.get_running_loop().time
        patient_until = clock() + _REGISTER_SECONDS
        displaced = False
        while identity(self._folder / "kubelet.sock") == kubelet and self._socket.exists():
            if rival := self._rival():
                # The kubelet listens to whoever registered last. Closing our socket would drop them too.
                displaced = True
                self.problem = rival
            elif displaced or (not self._streams and clock() > patient_until):
                return
            elif self._streams:
                self.problem, patient_until = None, 0
            await asyncio.sleep(LOOK_SECONDS)

    async def GetDevicePluginOptions(self, request: api.Empty, context: _Context) -> api.Options:
        return _OPTIONS

    async def ListAndWatch(self, request: api.Empty, context: _Context) -> AsyncIterator[api.DeviceList]:
        self._streams += 1
        try:
            while True:
                changed = self._changed
                yield api.DeviceList(devices=map(_encode, self._devices))
                await changed.wait()
        finally:
            self._streams -= 1

    async def GetPreferredAllocation(
        self, request: api.PreferenceRequest, context: _Context
    ) -> api.PreferenceResponse:
        response = api.PreferenceResponse()
        for choice in request.containers:
            asked = self._allocator.prefer(
                self.resource, [*choice.available], [*choice.required], choice.count
            )
            response.containers.add(ids=await _or_refuse(asked, context))
        return response

    async def Allocate(self, request: api.AllocateRequest, context: _Context) -> api.AllocateResponse:
        response = api.AllocateResponse()
        for devices in request.containers:
            given = await _or_refuse(self._allocator.allocate(self.resource, [*devices.ids]), context)
            if isinstance(given, Handover):
                files = [
                    api.DeviceFile(container_path=file, host_path=file, permissions="mrw")
                    for file in given.device_files
                ]
                response.containers.add(envs=given.variables, devices=files)
            else:
                response.containers.add(cdi_devices=[api.CDIDevice(name=name) for name in given])
        return response

    async def PreStartContainer(self, request: api.DeviceIDs, context: _Context) -> api.Empty:
        await _or_refuse(self._allocator.prepare(self.resource, [*request.ids]), context)
        return api.Empty()


async def _or_refuse(answer: Awaitable[T], context: _Context) -> T:
    try:
        return await answer
    except AliquotError as error:
        log.warning("told the kubelet: %s", error)
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


def _encode(device: Device) -> api.Device:
    topology = None if device.numa_node is None else api.Topology(nodes=[api.NUMANode(id=device.numa_node)])
    return api.Device(id=device.id, health="Healthy" if device.healthy else "Unhealthy", topology=topology)


def rival_sockets(folder: Path, names: str = r"nvidia.*\.sock") -> list[str]:
    """The names of the sockets at which other plugins for NVIDIA's GPUs listen."""
    try:
        listed = os.listdir(folder)  # noqa: PTH208 - the idle agent asks five times a second
    except OSError:
        return []
    return sorted(name for name in listed if re.fullmatch(names, name) and answers(folder / name))


def answers(path: Path) -> bool:
    """A plugin that was killed leaves its socket behind, so the file alone proves nothing."""
    if not path.exists():
        return False
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        return connection.connect_ex(str(path)) == 0
