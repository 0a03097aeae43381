"""The state directory, which all tenants of a node share.

    gpus/UUID/TENANT.usage      usage records
    tenants/TENANT/etc/grant    the grant, in a folder of its own so that it can be replaced while mounted
    tenants/TENANT/gpus         a link to gpus/

The limiter looks for `etc/grant` and `gpus` beside the path that it was loaded by. That is a link in the
tenant's folder under `aliquot run`, and a mount in a container.

On one machine these folders belong to whoever came first, who could replace what is in them, that link
included. So another user's `aliquot run` keeps its files where they are safe:

    STATE.TENANT/               the tenant's folder, in or else beside the state directory
    ...etc/UUID.usage           its usage record, of which gpus/ has a hard link for the neighbours

If these files are removed, the tenant's processes put them back: see native/limiter/folder.c.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from aliquot.api.versions import NewerFormat
from aliquot.core.allocations import Allocation
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.libraries import LIMITER
from aliquot.core.shares import Share
from aliquot.limiter import folders, grant_files, marks, records
from aliquot.limiter.records import Usage

DEFAULT_PATH = Path("/dev/shm/aliquot")
CONTAINER_FOLDER = PurePosixPath("/usr/local/aliquot")
CONTAINER_LIBRARY = CONTAINER_FOLDER / LIMITER.name
_RUN_PREFIX = "run-"
_PRELOAD_PREFIX = "preload-"


@dataclass(frozen=True)
class Tenant:
    """A tenant as its files show it: what it was given, and what it says that it uses."""

    allocation: Allocation
    usage: dict[str, Usage]
    """By GPU UUID. A GPU is missing if the tenant has damaged its record."""
    owner: int | None = None
    """The UID of whoever made its files."""
    started: float | None = None
    """Seconds since the epoch. If its files were cleaned away, this is when they were put back."""

    def held_on(self, uuid: str) -> int:
        return usage.memory if (usage := self.usage.get(uuid)) else 0


@dataclass(frozen=True)
class Mount:
    """A bind mount from the host into a tenant's container."""

    source: Path
    target: PurePosixPath
    writable: bool = False


def run_tenant(number: int) -> str:
    return f"{_RUN_PREFIX}{number:012x}"


def is_run_tenant(tenant: str) -> bool:
    """A tenant of `aliquot run` lasts as long as its processes, and any other until it is removed.

    The stored layout records the difference in the tenant's ID alone, and this is its only reader.
    """
    return tenant.startswith(_RUN_PREFIX)


def marked_tenants() -> set[str]:
    return {run_tenant(mark.tenant) for mark in marks.find_marks()}


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError:
        return []


def _origin(path: Path) -> tuple[int | None, float | None]:
    """Who made a file, and when it last changed. Its maker can forge neither."""
    try:
        status = path.lstat()
    except OSError:
        return None, None
    return status.st_uid, status.st_ctime


class StateDirectory:
    """The files of all tenants of one machine. Other users may write there, so nothing read is trusted."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or Path(os.environ.get("ALIQUOT_STATE_DIR") or DEFAULT_PATH)).absolute()
        self._created: dict[str, Path] = {}
        """Never looked up again, since another user can make a folder of the same tenant's name."""

    def _places_for(self, tenant: str) -> list[Path]:
        usual = self.path / "tenants" / grant_files.check_tenant_id(tenant)
        if not is_run_tenant(tenant):
            return [usual]
        return [usual, *(home / f"{self.path.name}.{tenant}" for home in (self.path, self.path.parent))]

    def tenant_folder(self, tenant: str) -> Path:
        places = self._places_for(tenant)
        return self._created.get(tenant) or next(filter(os.path.isdir, places), places[0])

    def grant_path(self, tenant: str) -> Path:
        return self.tenant_folder(tenant) / "etc" / "grant"

    def _listed_record(self, tenant: str, uuid: str) -> Path:
        return self.path / "gpus" / uuid / f"{tenant}{records.SUFFIX}"

    def _private_record(self, tenant: str, uuid: str) -> Path:
        return self.tenant_folder(tenant) / "etc" / f"{uuid}{records.SUFFIX}"

    def record_path(self, tenant: str, uuid: str) -> Path:
        if is_run_tenant(tenant) and os.path.lexists(private := self._private_record(tenant, uuid)):
            return private
        return self._listed_record(tenant, uuid)

    def make_shared(self, *below: str) -> Path:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for depth in range(len(below) + 1):
            folders.make_shared(folder := self.path.joinpath(*below[:depth]))
        return folder

    def is_safe(self, *below: str) -> bool:
        return all(folders.is_safe(self.path.joinpath(*below[:depth])) for depth in range(len(below) + 1))

    def _choose_folder(self, tenant: str) -> Path:
        usual, *others = self._places_for(tenant)
        if not others or self.is_safe("tenants"):
            return usual
        return self.safe_home() / others[0].name

    def safe_home(self) -> Path:
        """The state directory or else its parent: where no other user can replace this user's files."""
        if self.is_safe():
            return self.path
        if folders.is_safe(self.path.parent, of_the_system=True):
            return self.path.parent
        raise OSError(
            errno.EPERM, "another user could replace this tenant's files there, so root must own it"
        )

    def create_tenant(self, allocation: Allocation, *, any_user: bool = False) -> None:
        """Repeating this keeps the usage records, and gives running processes the new shares.

        A container may run as `any_user`, so then all may write its records. Only it has them mounted
        writable; keep other users of the host out by the mode of a folder above the state directory.
        """
        text = grant_files.format_grant(allocation)
        try:
            self.make_shared("tenants")
            folder = self._created[allocation.tenant] = self._choose_folder(allocation.tenant)
            for readable in (folder, folder / "etc"):
                readable.mkdir(0o755, exist_ok=True)
                readable.chmod(0o755)
            with suppress(FileExistsError):
                (folder / "gpus").symlink_to(os.path.relpath(self.path / "gpus", folder))
            for uuid, share in allocation.shares.items():
                self._create_record(allocation.tenant, uuid, share, 0o666 if any_user else 0o644)
            # A container that restarts must not need room that its neighbours may have taken.
            if self.grant_of(allocation.tenant) != grant_files.parse_grant(text):
                folders.write_whole(folder / "etc" / "grant", text.encode(), 0o444)
        except OSError as error:
            raise self.unusable(error) from error

    def replace_grant(self, allocation: Allocation) -> None:
        """Its running processes take the new shares up by themselves."""
        text = grant_files.format_grant(allocation)
        try:
            folders.write_whole(self.grant_path(allocation.tenant), text.encode(), 0o444)
        except OSError as error:
            raise self.unusable(error) from error

    def _create_record(self, tenant: str, uuid: str, share: Share, mode: int) -> None:
        self.make_shared("gpus", uuid)
        listed = self._listed_record(tenant, uuid)
        apart = is_run_tenant(tenant) and not self.is_safe("gpus", uuid)
        if not (record := self._private_record(tenant, uuid) if apart else listed).exists():
            folders.write_whole(record, records.blank_record(share), mode)
            if apart:
                listed.hardlink_to(record)

    def trim_records(self) -> list[str]:
        """Cuts back the records that have grown, and returns their tenants."""
        grown = [path for path in self.path.glob(f"gpus/*/*{records.SUFFIX}") if records.trim(path)]
        return [path.stem for path in grown]

    def unusable(self, error: OSError) -> AliquotError:
        return AliquotError(
            f"cannot keep state in {self.path}: {error.strerror}. Make room or mend its permissions, "
            "or set ALIQUOT_STATE_DIR to another folder for all tenants of this machine"
        )

    def remove_tenant(self, tenant: str) -> None:
        for uuid in _names_in(self.path / "gpus"):
            with suppress(OSError):
                self._listed_record(tenant, uuid).unlink()
        shutil.rmtree(self.tenant_folder(tenant), ignore_errors=True)
        self._created.pop(tenant, None)

    def tenant_ids(self) -> list[str]:
        """Every tenant that has a folder, also one that has ended or is half written."""
        prefix = f"{self.path.name}."
        names = (*_names_in(self.path), *_names_in(self.path.parent))
        apart = {name.removeprefix(prefix) for name in names if name.startswith(prefix + _RUN_PREFIX)}
        return sorted({*_names_in(self.path / "tenants"), *apart})

    def _read_grant(self, tenant: str) -> Allocation:
        with records.open_untrusted(self.grant_path(tenant)) as fd:
            return grant_files.parse_grant(os.read(fd, grant_files.LARGEST_FILE + 1).decode("latin-1"))

    def grant_of(self, tenant: str) -> Allocation | None:
        try:
            allocation = self._read_grant(tenant)
        except (OSError, InputError):
            return None
        return allocation if allocation.tenant == tenant else None

    def refuse_newer_tenants(self, uuid: str) -> None:
        """Raises if the GPU has a tenant whose booking we could not count, or with which no turns work."""
        for path in filter(records.is_in_use, self.path.glob(f"gpus/{uuid}/*{records.SUFFIX}")):
            try:
                records.check_version(path)
                self._read_grant(path.stem)
            except NewerFormat as error:
                raise AliquotError(f"cannot share {uuid} with tenant {path.stem!r}: {error}") from error
            except (OSError, InputError):
                continue

    def card_number(self, uuid: str) -> int:
        return marks.card_number(self.path / "gpus" / uuid)

    def mark_for(self, allocation: Allocation, all_gpus: Iterable[str]) -> marks.Mark:
        """Where a percentage comes to different sizes, the mark has the largest."""
        number = int(allocation.tenant.removeprefix(_RUN_PREFIX), 16)
        share = max(allocation.shares.values(), key=lambda share: share.memory_request)
        chosen = [self.card_number(uuid) for uuid in allocation.shares]
        if len(chosen) == 1:
            return marks.Mark(number, chosen[0], share, allocation.isolation)
        cards = marks.card_set(chosen, set(map(self.card_number, all_gpus)) - set(chosen))
        return marks.Mark(number, marks.card_number(self.path / "gpus"), share, allocation.isolation, cards)

    def is_held(self, allocation: Allocation) -> bool:
        """Whether a process has the tenant's record open. One that is just starting a program may not."""
        return any(records.is_in_use(self.record_path(allocation.tenant, uuid)) for uuid in allocation.shares)

    def tenants_on(self, uuids: Iterable[str]) -> list[Tenant]:
        """`tenants`, and those of these GPUs whose files are gone, as far as their marks tell."""
        listed, cards = self.tenants(), {self.card_number(uuid): uuid for uuid in uuids}
        names, all_cards = (
            {tenant.allocation.tenant for tenant in listed},
            marks.card_number(self.path / "gpus"),
        )
        unlisted = {}
        for pid, mark in marks.marked_processes():
            shares = {uuid: mark.share for card, uuid in cards.items() if mark.covers(card, all_cards)}
            if shares and (name := run_tenant(mark.tenant)) not in names:
                owner, _ = _origin(Path(f"/proc/{pid}"))
                unlisted[name] = Tenant(Allocation(name, name, shares, mark.isolation), {}, owner)
        return [*listed, *(unlisted[name] for name in sorted(unlisted))]

    def tenants(self) -> list[Tenant]:
        """The tenants that hold a grant now, and those that limit themselves by HAMi's variables."""
        allocations = [allocation for tenant in self.tenant_ids() if (allocation := self.grant_of(tenant))]
        marked = cache(marked_tenants)
        current = [
            allocation
            for allocation in allocations
            if not is_run_tenant(allocation.tenant)
            or self.is_held(allocation)
            or allocation.tenant in marked()
        ]
        return [*map(self._tenant_with, current), *self._preloaded_tenants()]

    def _tenant_with(self, allocation: Allocation) -> Tenant:
        made = _origin(self.tenant_folder(allocation.tenant) / "gpus")
        return Tenant(allocation, self.usage_of(allocation), *made)

    def usage_of(self, allocation: Allocation) -> dict[str, Usage]:
        found = {
            uuid: records.read_usage(self.record_path(allocation.tenant, uuid)) for uuid in allocation.shares
        }
        return {uuid: usage for uuid, usage in found.items() if usage}

    def _preloaded_tenants(self) -> Iterator[Tenant]:
        found: dict[str, dict[str, Usage]] = {}
        for path in sorted(self.path.glob(f"gpus/*/{_PRELOAD_PREFIX}*{records.SUFFIX}")):
            if (usage := records.read_usage(path)) and usage.processes:
                found.setdefault(path.stem, {})[path.parent.name] = usage
        for tenant, usages in found.items():
            shares = {uuid: usage.share for uuid, usage in usages.items()}
            owner, _ = _origin(self._listed_record(tenant, next(iter(usages))))
            yield Tenant(Allocation(tenant, tenant, shares), usages, owner)

    def container_mounts(self, allocation: Allocation, library: Path) -> list[Mount]:
        """In the order to mount them. The container must also preload `CONTAINER_LIBRARY`."""
        mounts = [
            Mount(library, CONTAINER_LIBRARY),
            Mount(self.tenant_folder(allocation.tenant) / "etc", CONTAINER_FOLDER / "etc"),
        ]
        for uuid in allocation.shares:
            record, inside = self.record_path(allocation.tenant, uuid), CONTAINER_FOLDER / "gpus" / uuid
            mounts += [Mount(record.parent, inside), Mount(record, inside / record.name, writable=True)]
        return mounts
