"""The API server's AdmissionReview, and our answer to it."""

from collections.abc import Callable

import msgspec

from aliquot.controller.scheduling.records import Amount
from aliquot.controller.settings import SchedulingSettings
from aliquot.controller.webhook.admission import Offered, admit
from aliquot.core.errors import InputError
from aliquot.core.json_text import decode_json
from aliquot.core.requests import check_container_count
from aliquot.kube.kinds import Object


class _Manifest(msgspec.Struct):
    spec: Object
    metadata: Object = {}


class _Request(msgspec.Struct):
    uid: str
    namespace: str
    object: _Manifest


class _Review(msgspec.Struct):
    request: _Request


def review(
    body: bytes, settings: SchedulingSettings, offered: Offered, quota_of: Callable[[str], Amount]
) -> bytes:
    """Raises msgspec.DecodeError if `body` is no review of a pod."""
    request = decode_json(body, _Review).request
    lists = (request.object.spec.get(key) for key in ("initContainers", "containers"))
    try:
        # Anyone in the cluster can call us, and scheduling waits while we read.
        check_container_count(sum(len(each) for each in lists if isinstance(each, list)))
        verdict = admit(
            msgspec.structs.asdict(request.object), settings, offered, quota_of(request.namespace)
        )
        response: Object = {"allowed": True, "warnings": verdict.warnings}
        if verdict.patch:
            # msgspec writes bytes as base64, which is how the patch has to travel.
            response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(verdict.patch)}
    except InputError as error:
        response = {"allowed": False, "status": {"code": 400, "message": str(error)}}
    answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    return msgspec.json.encode(answer | {"response": {"uid": request.uid, **response}})
