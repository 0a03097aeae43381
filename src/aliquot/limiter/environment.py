"""The library and the variables that make a tenant's processes load the limiter on one machine."""

import os
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from aliquot.core import mps
from aliquot.core.allocations import Allocation
from aliquot.core.libraries import LIMITER
from aliquot.host.root import replace_file
from aliquot.limiter import folders, mps_keeper
from aliquot.limiter.state import StateDirectory

_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
# The driver stops reading at -1. The limiter puts the rest in the variable's place when it is loaded, so
# only a program that runs without it finds no GPU. `visible.h` has the same.
HIDDEN_GPUS = "-1,aliquot:CUDA_VISIBLE_DEVICES="


def _can_load_from(folder: Path) -> bool:
    return not os.statvfs(folder).f_flag & os.ST_NOEXEC


def _lasting_copy(content: bytes) -> Path:
    """A copy of the limiter in a folder that no other user can change, or else the package's own file."""
    # Loaded late, since few machines need it and OpenSSL comes with it.
    import hashlib

    for home in (Path("/var/tmp"), Path(tempfile.gettempdir())):
        with suppress(OSError):
            if not _can_load_from(home) or not folders.is_safe(home, of_the_system=True):
                continue
            (own := home / f"aliquot-{os.geteuid()}").mkdir(0o755, exist_ok=True)
            if (status := own.lstat()).st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS:
                continue
            own.chmod(0o755)  # a tenant's child may run as another user
            copy = own / f"{hashlib.sha256(content).hexdigest()[:16]}-{LIMITER.name}"
            replace_file(copy, content, 0o755)
            copy.touch()  # these folders are cleaned by age
            return copy
    return LIMITER


def place_limiter(folder: Path) -> None:
    """The limiter finds its grant beside the path that it was loaded by.

    It is copied, so that the tenant outlasts the Python environment that started it.
    """
    content = LIMITER.read_bytes()
    if _can_load_from(folder):
        with suppress(OSError):  # a link may still fit where a copy does not
            folders.write_whole(folder / LIMITER.name, content, 0o755)
            return
    (folder / LIMITER.name).symlink_to(_lasting_copy(content))


def tenant_environment(
    allocation: Allocation, state: StateDirectory, base: Mapping[str, str]
) -> dict[str, str]:
    preload = [
        str(state.tenant_folder(allocation.tenant) / LIMITER.name),
        *filter(None, [base.get("LD_PRELOAD")]),
    ]
    link = state.tenant_folder(allocation.tenant) / mps_keeper.LINK
    client = mps.client_variables(allocation.shares, str(link.readlink())) if allocation.mps else {}
    return {
        **base,
        **client,
        "LD_PRELOAD": ":".join(preload),
        # The limiter counts these within the grant. UUIDs would break vLLM, which expects numbers.
        "CUDA_VISIBLE_DEVICES": HIDDEN_GPUS + ",".join(map(str, range(len(allocation.shares)))),
        "ALIQUOT_TENANT": allocation.tenant,
    }
