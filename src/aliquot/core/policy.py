"""NVIDIA's ClusterPolicy kind: which one counts, and what it asks for."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Policy:
    name: str = ""
    """Empty for the chart's own settings, which hold while there is no ClusterPolicy of ours."""
    created: str = ""
    spec: dict[str, Any] = field(default_factory=dict)

    def value(self, path: str, default: Any = None) -> Any:
        """The field at a path such as `driver.enabled`, or `default` if it is absent, null or empty."""
        found: Any = self.spec
        for part in path.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return default if found is None or found == "" else found

    @property
    def config_map(self) -> str:
        """The ConfigMap of device-plugin configs, in the release's namespace. Empty if there is none."""
        return str(self.value("devicePlugin.config.name", ""))

    @property
    def default_config(self) -> str:
        """The key for nodes that name none in their label."""
        return str(self.value("devicePlugin.config.default", ""))


def read_policy(obj: dict[str, Any]) -> Policy:
    metadata = obj["metadata"]
    return Policy(metadata["name"], metadata.get("creationTimestamp", ""), obj.get("spec") or {})


def oldest(policies: Iterable[Policy]) -> Policy | None:
    """The one that counts. Any other is ignored, so that a second policy cannot disturb a cluster."""
    return min(policies, key=lambda policy: (policy.created, policy.name), default=None)
