"""One document, which knows its file and lines."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import msgspec

from aliquot.core.errors import InputError
from aliquot.core.spelling import closest
from aliquot.documents.fitting import Fitter, Misfit, UnknownKeys
from aliquot.documents.nodes import Budget, Location, Node

T = TypeVar("T")

MOST_WARNINGS = 200


class DocumentError(InputError):
    """A mistake whose message starts with its place in the file that `source` names."""

    def __init__(self, message: str, source: str) -> None:
        super().__init__(message)
        self.source = source


@dataclass(frozen=True)
class Meaning:
    """What `aliquot check` says about a sound document."""

    summary: list[str]
    """Sentences for people."""
    details: Any = None
    """For `--json`: anything that msgspec can encode."""


@dataclass
class Document:
    """One YAML or JSON object. Every error and warning about it names the file, the line and the path."""

    root: Node
    source: str
    key: str | None = None
    """The ConfigMap key that held it, if any."""
    warnings: list[str] = field(default_factory=list)
    """Filled by `decode` and `warn`, each with file and line."""

    @classmethod
    def of(cls, value: dict[str, Any], source: str) -> "Document":
        """An object that came from the API server, so that it is decoded exactly as a file is."""
        return cls(Node.of(value, source, Budget()), source)

    @property
    def value(self) -> dict[str, Any]:
        return cast(dict[str, Any], self.root.plain())

    @property
    def kind(self) -> str | None:
        node = self.node("kind")
        return node.written if node else None

    @property
    def name(self) -> str | None:
        """The ConfigMap key, or else the object's name."""
        node = self.node("metadata", "name")
        return self.key or (node.written if node else None)

    def require_kind_of_object(self) -> None:
        """Raises InputError for a Kubernetes object without its `kind`. A config needs none."""
        keys = list(self.root.value) if isinstance(self.root.value, dict) else []
        if self.kind or not any(key.lower() in ("kind", "metadata", "spec", "data") for key in keys):
            return
        for key in keys:
            if key != "kind" and closest(key, ["kind"], likeness=0.75):
                raise self.error((key,), "unknown key: did you mean 'kind'?")
        raise self.error(
            (), "'kind' is missing: add a line such as 'kind: Pod' that says what this object is"
        )

    def node(self, *at: str | int) -> Node | None:
        node = self.root
        for step in at:
            children: Any = node.value if isinstance(node.value, dict | list) else {}
            try:
                node = children[step]
            except (LookupError, TypeError):
                return None
        return node

    def decode(
        self,
        model: type[T],
        at: Location = (),
        *,
        unknown: UnknownKeys = "warn",
        secret: tuple[str, ...] = (),
    ) -> T:
        """The value at `at` as `model`, which is any type that msgspec knows.

        Text fields get scalars as they were written (`0302`, `535.10`), numbers and booleans may be
        quoted, and null stands for a field's default. An `unknown` key is ignored, or gives a warning;
        with "refuse-typos", one that resembles a field or belongs at another level is an error,
        and with "refuse" each is.
        Under a `secret` key, a value of the wrong type is not quoted in the error.
        """
        fitter = Fitter(model, unknown)
        try:
            value = fitter.fit(self.node(*at) or Node(None), at)
            decoded = msgspec.convert(value, model)
        except Misfit as misfit:
            is_secret = any(key in misfit.at for key in secret)
            raise self.error(misfit.at, misfit.without_value if is_secret else misfit.problem) from None
        except msgspec.ValidationError as error:
            raise self.error(at, str(error)) from None
        for location, problem in fitter.warnings:
            self.warn(location, problem)
        return decoded

    def error(self, at: Location, problem: str) -> DocumentError:
        """An error to raise, which starts with the file, line and path of the value at `at`."""
        return DocumentError(self._located(at, problem), self.source)

    def warn(self, at: Location, problem: str) -> None:
        if len(self.warnings) >= MOST_WARNINGS:
            self.warnings[MOST_WARNINGS:] = [f"{self.source}: further warnings are left out"]
        elif (warning := self._located(at, problem)) not in self.warnings:
            self.warnings.append(warning)

    def _located(self, at: Location, problem: str) -> str:
        nodes = (self.node(*at[:length]) for length in range(len(at), -1, -1))
        line = next((node.line for node in nodes if node and node.line), None)
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in at).removeprefix(".")
        place = f"{self.source}:{line}" if line else self.source
        return f"{place}: {path}: {problem}" if path else f"{place}: {problem}"
