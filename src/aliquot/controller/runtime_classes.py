"""Keeps `runtimeClassName: nvidia` working. GPUs arrive by CDI, so the ordinary handler serves it."""

import os
from dataclasses import dataclass

from aliquot.controller.context import Context
from aliquot.kube.informer import Informer
from aliquot.kube.kinds import RUNTIME_CLASSES, Object
from aliquot.kube.ownership import OWNED_LABEL, is_ours
from aliquot.kube.reconciler import Reconciler

NAMES = ("nvidia", "nvidia-cdi", "nvidia-legacy")


@dataclass(frozen=True)
class RuntimeClass:
    uid: str
    handler: str
    ours: bool


def _read(obj: Object) -> RuntimeClass:
    return RuntimeClass(obj["metadata"]["uid"], obj["handler"], is_ours(obj))


def install(context: Context) -> None:
    handler = os.environ.get("ALIQUOT_RUNTIME_HANDLER", "runc")
    classes = Informer(context.client, RUNTIME_CLASSES, _read)

    def wanted() -> set[str]:
        # The GPU Operator makes these classes itself.
        if not handler or context.policies.is_foreign:
            return set()
        return {*NAMES, str(context.policies.active.value("operator.runtimeClass", "nvidia"))}

    async def reconcile(_: str) -> None:
        for name, found in list(classes.items.items()):
            # A handler cannot be edited. The deletion wakes us again, to make the new class.
            if found.ours and (name not in wanted() or found.handler != handler):
                await context.client.delete(RUNTIME_CLASSES, name, uid=found.uid)
        for name in sorted(wanted() - classes.items.keys(), key=lambda name: name not in NAMES):
            metadata = {"name": name, "labels": {OWNED_LABEL: "true"}}
            await context.client.create(RUNTIME_CLASSES, {"metadata": metadata, "handler": handler})

    def notes() -> list[str]:
        return [
            f"RuntimeClass {name} is not ours and needs the handler {found.handler} on each node: "
            "if pods that name it cannot start, delete it and it will be replaced"
            for name in sorted(wanted())
            if (found := classes.items.get(name)) and not found.ours and found.handler != handler
        ]

    loop = Reconciler("RuntimeClass", reconcile)
    loop.wake()
    classes.on_change(lambda *_: loop.wake())
    classes.on_change(lambda *_: context.report())
    context.policies.on_change(loop.wake)
    context.notes.append(notes)
    context.always.append(classes.run)
    context.needs.append(classes.synced)
    context.as_leader.append(loop.run)
