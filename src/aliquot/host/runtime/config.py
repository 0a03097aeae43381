"""Which files carry an item's settings for each runtime, and in what form."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tomlkit

from aliquot.core.node_config import runtime_settings
from aliquot.core.node_config.precedence import overruled
from aliquot.core.node_config.runtime_settings import CRI_PLUGINS, Key, Settings, cri_key
from aliquot.host.files import Form
from aliquot.host.journal import Runtime
from aliquot.host.kernel import HEADER
from aliquot.host.machine import HostError, Machine
from aliquot.host.runtime.toml_files import TomlFile, parse, values_in

ENABLE_CDI = cri_key("enable_cdi")

_DROP_IN = "99-aliquot.toml"
_BASE_TEMPLATE = '{{ template "base" . }}\n'


@dataclass(frozen=True)
class Placement:
    wanted: dict[str, Settings] = field(default_factory=dict)
    """By file."""
    in_force: Settings = field(default_factory=dict)
    """What the runtime's files say now."""
    own: Settings = field(default_factory=dict)
    """The item's settings, in the runtime's words."""
    left_out: list[Key] = field(default_factory=list)


def place(machine: Machine, runtime: Runtime, settings: Settings, later: Settings | None = None) -> Placement:
    """`later` has the settings of the items that come after this one."""
    if not runtime.config:
        raise HostError(
            f"the kubelet's runtime at {runtime.socket} is not one whose config we edit "
            "(containerd, k3s, RKE2, CRI-O): set it up by its own means"
        )
    if runtime.name == "crio":
        own, left_out = runtime_settings.for_crio(settings)
        # Only here is it known that one of CRI-O's keys and one of containerd's are the same.
        theirs, _ = runtime_settings.for_crio(later or {})
        own = {key: value for key, value in own.items() if not overruled(key, value, theirs)}
        files = ["/etc/crio/crio.conf", *_matching(machine, "/etc/crio/crio.conf.d/*")]
        return Placement({runtime.config: own} if own else {}, _merged(machine, files), own, left_out)
    text = machine.read(runtime.config)
    if text is None and runtime.name != "containerd":
        raise HostError(f"{runtime.name} has not generated {runtime.config} yet: start it once first")
    root = parse(text, runtime.config)
    own = runtime_settings.for_containerd(settings, _version(root))
    imported = _imports(machine, runtime.config, root)
    in_force = _merged(machine, [runtime.config, *imported])
    if not own:
        return Placement(in_force=in_force)
    if runtime.name != "containerd":
        return Placement(_place_beside_generated(machine, runtime, root, own), in_force, own)
    # containerd 1.x takes a plugin's whole table from the last file that has it.
    wanted: dict[str, Settings] = {}
    for key, value in own.items():
        having = (
            file for file in reversed(imported) if any(k[:2] == key[:2] for k in _merged(machine, [file]))
        )
        wanted.setdefault(next(having, runtime.config), {})[key] = value
    return Placement(wanted, in_force, own)


def cdi_is_off(machine: Machine, runtime: Runtime) -> bool:
    """By the files alone. CRI-O has no such setting, and from config version 3 on it is on unless refused."""
    if runtime.name in ("crio", "other"):
        return False
    root = parse(machine.read(runtime.config), runtime.config)
    if {"cri", CRI_PLUGINS[2]} & set(root.get("disabled_plugins", [])):
        return False  # Docker's containerd, which serves no kubelet.
    (key,) = runtime_settings.for_containerd({ENABLE_CDI: True}, _version(root))
    return not place(machine, runtime, {}).in_force.get(key, _version(root) >= 3)


def form_of(machine: Machine, runtime: Runtime | None, path: str) -> Form:
    if path.endswith(".tmpl"):
        return _Template(f"{posixpath.dirname(path)}/{_DROP_IN}")
    if runtime and runtime.name in ("k3s", "rke2") and path.endswith(_DROP_IN):
        return _DropIn(path, parse(machine.read(runtime.config), runtime.config))
    is_root = runtime is not None and runtime.name == "containerd" and path == runtime.config
    return _ContainerdFile(path) if is_root else TomlFile(path)


def _version(config: dict[str, Any]) -> int:
    """Never from `containerd config dump`, which prints a migrated one that the file must not claim."""
    version = config.get("version", 1 if config else 2)
    if version not in (1, 2, 3, 4):
        raise HostError(f"containerd config version {version!r} is not one that we know, so it is left alone")
    return int(version)


def _matching(machine: Machine, pattern: str) -> list[str]:
    folder, name = posixpath.split(pattern)
    files = machine.path(folder).glob(name) if name else ()
    return sorted(f"{folder}/{file.name}" for file in files if file.is_file() and not file.name.endswith("~"))


def _patterns(config_path: str, config: dict[str, Any]) -> list[str]:
    return [posixpath.join(posixpath.dirname(config_path), str(each)) for each in config.get("imports", [])]


def _imports(machine: Machine, config_path: str, config: dict[str, Any]) -> list[str]:
    files = (file for pattern in _patterns(config_path, config) for file in _matching(machine, pattern))
    return [file for file in files if file != config_path]


def _merged(machine: Machine, files: Iterable[str]) -> Settings:
    return {key: value for file in files for key, value in values_in(machine.read(file), file).items()}


def _place_beside_generated(
    machine: Machine, runtime: Runtime, generated: dict[str, Any], own: Settings
) -> dict[str, Settings]:
    """k3s and RKE2 write their config anew at each start, so ours goes in a file that it imports."""
    folder = posixpath.dirname(runtime.config)
    patterns = _patterns(runtime.config, generated)
    if open_folder := next((each for each in patterns if each.endswith("/*.toml")), None):
        return {open_folder.replace("*.toml", _DROP_IN): own}
    drop_in = f"{folder}/{_DROP_IN}"
    templates = [f"{folder}/config-v3.toml.tmpl"] * (_version(generated) >= 3) + [
        f"{folder}/config.toml.tmpl"
    ]
    template = next(filter(machine.exists, templates), templates[0])
    if patterns and drop_in not in patterns:
        raise HostError(f'{template} has imports of its own: add "{folder}/conf.d/*.toml" to them')
    return {drop_in: own, template: {("imports",): drop_in}}


class _ContainerdFile(TomlFile):
    def edit(self, text: str | None, own: Settings, others: Settings) -> str | None:
        values = values_in(text, self.path)
        needed: Settings = {} if parse(text, self.path) or not own else {("version",): 2}
        for key in own:
            # containerd 1.x forgets its built-in runc once the file lists any runtime.
            if key[2:4] == ("containerd", "runtimes") and not any(k[:4] == key[:4] for k in values):
                needed[(*key[:4], "runc", "runtime_type")] = "io.containerd.runc.v2"
        return super().edit(text, needed | own, others)


@dataclass(frozen=True)
class _DropIn:
    """An import may replace a plugin's whole table, so it repeats the generated one."""

    path: str
    generated: dict[str, Any]
    mode: int = 0o600  # The generated table may hold a registry's password.

    def edit(self, text: str | None, own: Settings, others: Settings) -> str | None:
        settings = others | own
        touched = {key[1] for key in settings if key[0] == "plugins" and len(key) > 1}
        tables = {name: table for name, table in self.generated.get("plugins", {}).items() if name in touched}
        base = HEADER + tomlkit.dumps({"version": _version(self.generated), "plugins": tables})
        return TomlFile(self.path).edit(base, dict(sorted(settings.items())), {})

    def undo(self, text: str, original: str | None, keys: Iterable[Key]) -> str | None:
        return original


@dataclass(frozen=True)
class _Template:
    """A Go template, which is not TOML and is never parsed. It gains one line at the top."""

    drop_in: str
    mode: int = 0o644

    @property
    def _line(self) -> str:
        return f'imports = ["{self.drop_in}"] # Added by Aliquot\n'

    def edit(self, text: str | None, own: Settings, others: Settings) -> str | None:
        return text if text and self._line in text else self._line + (text or _BASE_TEMPLATE)

    def undo(self, text: str, original: str | None, keys: Iterable[Key]) -> str | None:
        return text.replace(self._line, "") if list(keys) else text
