"""Being a DRA driver to the kubelet, which finds our socket by itself."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import grpc

from aliquot.api.claim_grants import PreparedDevice
from aliquot.api.claims import DRIVER
from aliquot.core.errors import AliquotError
from aliquot.core.problems import Pending, Problem
from aliquot.host.identity import identity
from aliquot.kubelet.device_plugin import LOOK_SECONDS, answers
from aliquot.kubelet.protos import dra_pb2 as api
from aliquot.kubelet.protos import dra_pb2_grpc, registration_pb2, registration_pb2_grpc

log = logging.getLogger(__name__)

FOLDER_NAME = "plugins_registry"
SOCKET_NAME = "aliquot-dra.sock"
UNREGISTERED = Pending("waiting for the kubelet to register the DRA driver")
_REMEDY = "the kubelet must be 1.34 or later, and the chart's kubelet folder must be its --root-dir"

_Context = grpc.aio.ServicerContext[Any, Any]


class ClaimName(NamedTuple):
    """A ResourceClaim as the kubelet names it. The UID tells it from a later claim of the same name."""

    namespace: str
    name: str
    uid: str


class Preparer(Protocol):
    """An `AliquotError` goes to the kubelet, which shows it on the pod and tries again."""

    async def prepare(self, claim: ClaimName) -> Sequence[PreparedDevice]:
        """Called before the claim's first pod on this node starts, and not for each container."""

    def unprepare(self, uid: str) -> None:
        """Called once its last pod has stopped, even if `prepare` failed."""


def rival_socket(folder: Path) -> str | None:
    """NVIDIA's driver has the same name as ours, and the kubelet would use whichever came last."""
    return next((path.name for path in folder.glob(f"{DRIVER}*-reg.sock") if answers(path)), None)


class DRAPlugin:
    """The gRPC server of the DRA driver. It makes its socket again if that is removed."""

    def __init__(self, folder: Path, preparer: Preparer, on_change: Callable[[], object]) -> None:
        self.problem: Problem | None = UNREGISTERED
        """Why the kubelet is not using us, if it is not."""
        self._socket = folder / SOCKET_NAME
        self._preparer = preparer
        self._on_change = on_change

    async def run(self) -> None:
        try:
            while True:
                if self._socket.parent.is_dir():
                    await self._serve()
                else:
                    self._set_problem(
                        Problem(f"there is no {FOLDER_NAME} in {self._socket.parent.parent}", _REMEDY)
                    )
                await asyncio.sleep(LOOK_SECONDS)
        finally:
            self.problem = UNREGISTERED

    async def _serve(self) -> None:
        server = grpc.aio.server()
        dra_pb2_grpc.add_DRAPluginServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        registration_pb2_grpc.add_RegistrationServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        try:
            self._socket.unlink(missing_ok=True)
            server.add_insecure_port(f"unix:{self._socket}")
            self._set_problem(UNREGISTERED)
            await server.start()
            ours = identity(self._socket)
            while identity(self._socket) == ours:
                await asyncio.sleep(LOOK_SECONDS)
        except (OSError, RuntimeError) as error:
            self._set_problem(Problem(f"cannot serve {self._socket.name}: {error}", _REMEDY))
        finally:
            await server.stop(None)

    def _set_problem(self, problem: Problem | None) -> None:
        if problem != self.problem:
            log.info("DRA: %s", problem.message if problem else "registered with the kubelet")
            self.problem = problem
            self._on_change()

    async def GetInfo(self, request: registration_pb2.Empty, context: _Context) -> registration_pb2.Info:
        # Without an endpoint of its own, the driver is called on this same socket.
        return registration_pb2.Info(type="DRAPlugin", name=DRIVER, services=["v1.DRAPlugin"])

    async def NotifyRegistrationStatus(
        self, request: registration_pb2.Outcome, context: _Context
    ) -> registration_pb2.Empty:
        refusal = Problem(f"the kubelet refused the driver: {request.error}", _REMEDY)
        self._set_problem(None if request.registered else refusal)
        return registration_pb2.Empty()

    async def NodePrepareResources(self, request: api.Claims, context: _Context) -> api.Prepared:
        response = api.Prepared()
        for claim in request.claims:
            try:
                devices = await self._preparer.prepare(ClaimName(claim.namespace, claim.name, claim.uid))
                response.by_uid[claim.uid].devices.extend(map(_encode, devices))
            except AliquotError as error:
                log.warning("told the kubelet of claim %s/%s: %s", claim.namespace, claim.name, error)
                response.by_uid[claim.uid].error = str(error)
        return response

    async def NodeUnprepareResources(self, request: api.Claims, context: _Context) -> api.Unprepared:
        response = api.Unprepared()
        for claim in request.claims:
            answer = response.by_uid[claim.uid]
            try:
                self._preparer.unprepare(claim.uid)
            except AliquotError as error:
                answer.error = str(error)
        return response


def _encode(device: PreparedDevice) -> api.Device:
    return api.Device(
        requests=[device.request],
        pool=device.pool,
        name=device.name,
        cdi_devices=device.cdi_devices,
        share_id=device.share_id,
    )
