"""`aliquot check` for manifests that hold a pod: what the webhook would make of it."""

import math
from dataclasses import asdict
from typing import Any

from aliquot.controller.scheduling.records import Amount
from aliquot.controller.settings import SchedulingSettings
from aliquot.controller.webhook.admission import Offered, admit
from aliquot.core.documents import Document, Location, Meaning
from aliquot.core.errors import InputError
from aliquot.core.requests import describe_request

_POD_AT: dict[str | None, Location] = {"Pod": (), "CronJob": ("spec", "jobTemplate", "spec", "template")}
_ANY_CARD = Offered(largest_fractional_mib=1 << 20)


def explain(document: Document) -> Meaning:
    at = _POD_AT.get(document.kind, ("spec", "template"))
    if (node := document.node(*at)) is None or document.node(*at, "spec", "containers") is None:
        raise document.error(at, "there is no spec.containers here")
    try:
        verdict = admit(_as_sent(node.plain()), SchedulingSettings(), _ANY_CARD, Amount(math.inf, math.inf))
    except InputError as error:
        raise document.error(at, str(error)) from None
    for warning in verdict.warnings:
        document.warn(at, warning)
    if verdict.request is None and document.node(*at, "spec", "resourceClaims"):
        return Meaning(["It gets its devices through claims."], {})
    if verdict.request is None:
        return Meaning(["It asks for no share of a GPU, and for no nvidia.com/gpu."], {})
    return Meaning(
        describe_request(verdict.request), {name: asdict(each) for name, each in verdict.request.containers}
    )


def _as_sent(value: Any, key: str = "") -> Any:
    """kubectl leaves out nulls, and the API server takes a quantity as a number or as text."""
    if isinstance(value, dict):
        given = {name: each for name, each in value.items() if each is not None}
        if key in ("limits", "requests", "overhead"):
            return {name: str(each) for name, each in given.items()}
        return {name: _as_sent(each, name) for name, each in given.items()}
    return [_as_sent(each) for each in value] if isinstance(value, list) else value
