"""The state directory, which all tenants of a node share.

    gpus/UUID/TENANT.usage      usage records
    tenants/TENANT/etc/grant    the grant, in a folder of its own so that it can be replaced while mounted
    tenants/TENANT/gpus         a link to gpus/

The limiter looks for `etc/grant` and `gpus` beside the path that it was loaded by. That is a link in the
tenant's folder under `aliquot run`, and a mount in a container.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from aliquot.core.errors import AliquotError, InputError
from aliquot.core.libraries import LIMITER
from aliquot.core.shares import Grant
from aliquot.limiter import grant_files, records
from aliquot.limiter.records import Usage

DEFAULT_PATH = Path("/dev/shm/aliquot")
CONTAINER_FOLDER = PurePosixPath("/usr/local/aliquot")
CONTAINER_LIBRARY = CONTAINER_FOLDER / LIMITER.name
RUN_PREFIX = "run-"
"""Tenants of `aliquot run`, which last as long as their processes. Others last until they are removed."""
_PRELOAD_PREFIX = "preload-"


@dataclass(frozen=True)
class Tenant:
    grant: Grant
    usage: dict[str, Usage]
    """By GPU UUID. A GPU is missing if the tenant has damaged its record."""


@dataclass(frozen=True)
class Mount:
    source: Path
    target: PurePosixPath
    writable: bool = False


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError:
        return []


def _write_whole(path: Path, content: bytes, mode: int) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as scratch:
        try:
            scratch.write(content)
            scratch.flush()
            os.fchmod(scratch.fileno(), mode)
            Path(scratch.name).replace(path)
        except OSError:
            Path(scratch.name).unlink()
            raise


class StateDirectory:
    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or Path(os.environ.get("ALIQUOT_STATE_DIR") or DEFAULT_PATH)).absolute()

    def tenant_folder(self, tenant: str) -> Path:
        return self.path / "tenants" / grant_files.check_tenant_id(tenant)

    def record_path(self, tenant: str, uuid: str) -> Path:
        return self.path / "gpus" / uuid / f"{tenant}{records.SUFFIX}"

    def make_shared(self, *below: str) -> Path:
        """Sticky and open to all, like /tmp: any user can add to it, and none can remove what others add."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for depth in range(len(below) + 1):
            folder = self.path.joinpath(*below[:depth])
            with suppress(FileExistsError):
                folder.mkdir()
                folder.chmod(0o1777)
        return folder

    def create_tenant(self, grant: Grant, *, any_user: bool = False) -> None:
        """Repeating this keeps the usage records, and gives running processes the new shares.

        A container may run as `any_user`, so then all may write its records. Only it has them mounted
        writable; keep other users of the host out by the mode of a folder above the state directory.
        """
        text = grant_files.format_grant(grant)
        folder = self.tenant_folder(grant.tenant)
        try:
            self.make_shared("tenants")
            for readable in (folder, folder / "etc"):
                readable.mkdir(exist_ok=True)
                readable.chmod(0o755)
            with suppress(FileExistsError):
                (folder / "gpus").symlink_to("../../gpus")
            for uuid, share in grant.shares.items():
                self.make_shared("gpus", uuid)
                if not (record := self.record_path(grant.tenant, uuid)).exists():
                    _write_whole(record, records.blank_record(share), 0o666 if any_user else 0o644)
            _write_whole(folder / "etc" / "grant", text.encode(), 0o444)
        except OSError as error:
            raise self.unusable(error) from error

    def unusable(self, error: OSError) -> AliquotError:
        return AliquotError(
            f"cannot keep state in {self.path}: {error.strerror}. Make room or mend its permissions, "
            "or set ALIQUOT_STATE_DIR to another folder for all tenants of this machine"
        )

    def remove_tenant(self, tenant: str) -> None:
        for uuid in _names_in(self.path / "gpus"):
            with suppress(OSError):
                self.record_path(tenant, uuid).unlink()
        shutil.rmtree(self.tenant_folder(tenant), ignore_errors=True)

    def tenant_ids(self) -> list[str]:
        """Every tenant that has a folder, also one that has ended or is half written."""
        return _names_in(self.path / "tenants")

    def grant_of(self, tenant: str) -> Grant | None:
        try:
            with records.open_untrusted(self.tenant_folder(tenant) / "etc" / "grant") as fd:
                grant = grant_files.parse_grant(
                    os.read(fd, grant_files.LARGEST_FILE).decode(errors="replace")
                )
        except (OSError, InputError):
            return None
        return grant if grant.tenant == tenant else None

    def is_in_use(self, grant: Grant) -> bool:
        return any(records.is_in_use(self.record_path(grant.tenant, uuid)) for uuid in grant.shares)

    def tenants(self) -> list[Tenant]:
        """The tenants that hold a grant now, and those that limit themselves by HAMi's variables."""
        grants = [grant for tenant in self.tenant_ids() if (grant := self.grant_of(tenant))]
        current = [
            grant for grant in grants if not grant.tenant.startswith(RUN_PREFIX) or self.is_in_use(grant)
        ]
        return [Tenant(grant, self._usage_of(grant)) for grant in current] + list(self._preloaded_tenants())

    def _usage_of(self, grant: Grant) -> dict[str, Usage]:
        found = {uuid: records.read_usage(self.record_path(grant.tenant, uuid)) for uuid in grant.shares}
        return {uuid: usage for uuid, usage in found.items() if usage}

    def _preloaded_tenants(self) -> Iterator[Tenant]:
        found: dict[str, dict[str, Usage]] = {}
        for path in sorted(self.path.glob(f"gpus/*/{_PRELOAD_PREFIX}*{records.SUFFIX}")):
            if (usage := records.read_usage(path)) and usage.processes:
                found.setdefault(path.stem, {})[path.parent.name] = usage
        for tenant, usages in found.items():
            yield Tenant(Grant(tenant, tenant, {uuid: usage.share for uuid, usage in usages.items()}), usages)

    def container_mounts(self, grant: Grant, library: Path) -> list[Mount]:
        """In the order to mount them. The container must also preload `CONTAINER_LIBRARY`."""
        mounts = [
            Mount(library, CONTAINER_LIBRARY),
            Mount(self.tenant_folder(grant.tenant) / "etc", CONTAINER_FOLDER / "etc"),
        ]
        for uuid in grant.shares:
            record, inside = self.record_path(grant.tenant, uuid), CONTAINER_FOLDER / "gpus" / uuid
            mounts += [Mount(record.parent, inside), Mount(record, inside / record.name, writable=True)]
        return mounts
