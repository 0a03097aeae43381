"""Getting round a fault of Kubernetes 1.34's scheduler, where consumable capacity is on. Pure.

For the Nth device of a request it checks the room on the Nth device of the slice too, whichever it is
about to take. So a full first card closes the whole node, and an N beyond the slice's end crashes it.
Devices that no class selects, and that therefore always have room, take those places.
"""

from aliquot.kube.kinds import Object

_MOST_IN_A_CLAIM = 32
_MOST_IN_A_SLICE = 128


def needs_placeholders(server_version: str) -> bool:
    return server_version.startswith("v1.34.")


def with_placeholders(devices: list[Object]) -> list[Object]:
    capacity = {name: {"value": "1Ei"} for device in devices for name in device["capacity"]}
    placeholder = {"attributes": {"type": {"string": "placeholder"}}, "capacity": capacity}
    count = min(_MOST_IN_A_CLAIM, _MOST_IN_A_SLICE - len(devices)) if devices else 0
    return [*({"name": f"placeholder-{number}", **placeholder} for number in range(count)), *devices]
