"""The webhook as a part of the controller. Every replica serves it."""

import asyncio
import ssl
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from aliquot.controller.context import Context
from aliquot.controller.scheduling.records import Amount, record_quota, tightest
from aliquot.controller.settings import SchedulingSettings, read_settings
from aliquot.controller.webhook.admission import Offered
from aliquot.controller.webhook.certificates import renewed
from aliquot.controller.webhook.reviews import review
from aliquot.core.errors import AliquotError
from aliquot.core.gpunode import Offer
from aliquot.kube.client import Selection
from aliquot.kube.informer import Informer, whole
from aliquot.kube.kinds import MUTATING_WEBHOOKS, RESOURCE_QUOTAS, SECRETS, Object
from aliquot.kube.reconciler import Reconciler

NAME = "aliquot-webhook"
"""Of the Service, the Secret and the MutatingWebhookConfiguration."""
PORT = 9443
_CHECK_SECONDS = 3600


class Webhook:
    def __init__(self, context: Context, settings: SchedulingSettings) -> None:
        self._context, self._settings = context, settings
        self._secret_name = settings.certificate_secret or NAME
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._offered: Offered | None = None
        self._trusted = asyncio.Event()

        client = context.client
        one_secret = Selection(context.namespace, fields=f"metadata.name={self._secret_name}")
        self._secret = Informer(client, SECRETS, whole, one_secret)
        self._registration = Informer(
            client, MUTATING_WEBHOOKS, whole, Selection(fields=f"metadata.name={NAME}")
        )
        self._quotas = Informer(client, RESOURCE_QUOTAS, record_quota)
        certificates = Reconciler("the webhook's certificate", self._keep_certificate, longest_wait=5)
        self._secret.on_change(lambda *_: certificates.wake())
        self._registration.on_change(lambda *_: certificates.wake())
        certificates.wake()
        context.gpu_nodes.on_change(self._forget_offers)
        context.always += [
            self._secret.run,
            self._registration.run,
            self._quotas.run,
            certificates.run,
            self._serve,
        ]
        context.needs += [self._quotas.synced, self._trusted]

    async def _keep_certificate(self, _: str) -> float:
        """Any replica may do this. Writes are conditional, so one wins and the others follow."""
        await self._secret.synced.wait()
        secret = next(iter(self._secret.items.values()), None)
        data: Mapping[str, bytes] = {
            key: b64decode(value) for key, value in (secret or {}).get("data", {}).items()
        }
        if not self._settings.certificate_secret:
            wanted = renewed(data, f"{NAME}.{self._context.namespace}.svc", datetime.now(UTC))
            if wanted is not data:
                await self._store(secret, wanted)
                return _CHECK_SECONDS
        if missing := {"tls.crt", "tls.key", "ca.crt"} - data.keys():
            raise AliquotError(f"the Secret {self._secret_name} lacks {', '.join(sorted(missing))}")
        bundle = b64encode(data["ca.crt"]).decode()
        for registration in list(self._registration.items.values()):
            hooks = registration.get("webhooks", [])
            if any(hook["clientConfig"].get("caBundle") != bundle for hook in hooks):
                patch = {
                    "webhooks": [
                        {"name": hook["name"], "clientConfig": {"caBundle": bundle}} for hook in hooks
                    ]
                }
                await self._context.client.patch(MUTATING_WEBHOOKS, NAME, patch, style="strategic-merge")
        # Python loads keys only from files. This one has no name, and the pod's /tmp is in memory.
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(data["tls.key"] + b"\n" + data["tls.crt"])
            self._tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        self._trusted.set()
        return _CHECK_SECONDS

    async def _store(self, secret: Object | None, data: Mapping[str, bytes]) -> None:
        encoded = {"data": {key: b64encode(value).decode() for key, value in data.items()}}
        if secret:
            await self._context.client.replace(SECRETS, secret | encoded)
        else:
            labels = {"aliquot.dev/owned": "true"}
            metadata = {"name": NAME, "namespace": self._context.namespace, "labels": labels}
            await self._context.client.create(SECRETS, {"metadata": metadata, **encoded})

    def _forget_offers(self, *_: object) -> None:
        self._offered = None

    def _offers(self) -> Offered:
        if self._offered is None:
            gpus = [gpu for status in self._context.gpu_nodes.items.values() for gpu in status.gpus]
            sizes = (gpu.memory_mib or 0 for gpu in gpus if gpu.offer is Offer.FRACTIONAL)
            self._offered = Offered(
                frozenset(name for gpu in gpus for name in gpu.resources), max(sizes, default=0)
            )
        return self._offered

    def _quota_of(self, namespace: str) -> Amount:
        return tightest(hard for key, hard in self._quotas.items.items() if key.startswith(f"{namespace}/"))

    async def _review(self, call: web.Request) -> web.Response:
        try:
            answer = review(await call.read(), self._settings, self._offers(), self._quota_of)
        except msgspec.DecodeError as error:
            return web.Response(status=400, text=f"expected an AdmissionReview for a pod: {error}\n")
        return web.Response(body=answer, content_type="application/json")

    async def _serve(self) -> None:
        app = web.Application(client_max_size=8 << 20)
        app.add_routes([web.post("/pods", self._review)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
        await runner.setup()
        try:
            await self._context.wait_synced()
            await web.TCPSite(runner, port=PORT, ssl_context=self._tls).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


def install(context: Context) -> None:
    settings = read_settings()
    if settings.enabled:
        Webhook(context, settings)
