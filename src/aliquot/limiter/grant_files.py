"""The grant file, which the limiter reads. docs/limiter.md describes it."""

import re
from urllib.parse import quote, unquote

from aliquot.core.errors import InputError
from aliquot.core.shares import Grant, Priority, Share

VERSION = 1
MOST_GPUS = 32
LARGEST_FILE = 16383
_LONGEST_NAME = 400
_TENANT = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,198}")
_UUID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,46}")


def check_tenant_id(tenant: str) -> str:
    if not _TENANT.fullmatch(tenant):
        raise InputError(
            f"{tenant!r} cannot identify a tenant: use up to 199 letters, digits, '.', '_' and '-'"
        )
    return tenant


def _check(grant: Grant) -> Grant:
    check_tenant_id(grant.tenant)
    if not 1 <= len(grant.shares) <= MOST_GPUS:
        raise InputError(f"a grant needs 1 to {MOST_GPUS} GPUs, and this one has {len(grant.shares)}")
    for uuid, share in grant.shares.items():
        if not _UUID.fullmatch(uuid):
            raise InputError(f"{uuid!r} is not a GPU's UUID")
        # The file has 0 for "no limit", so a zero here would grant everything.
        if share.memory is not None and not 0 < share.memory < 10**18:
            raise InputError(f"a share of {share.memory} bytes cannot be granted")
        if share.compute is not None and not 1 <= share.compute <= 100:
            raise InputError(f"a share of {share.compute} percent cannot be granted")
    return grant


def format_grant(grant: Grant) -> str:
    lines = [
        f"aliquot-grant={VERSION}",
        f"tenant={_check(grant).tenant}",
        f"name={quote(grant.name[:_LONGEST_NAME], errors='replace')}",
    ]
    lines += [
        f"gpu={uuid} memory={share.memory or 0} compute={share.compute or 0} "
        f"burst={share.burst:d} priority={share.priority}"
        for uuid, share in grant.shares.items()
    ]
    return "\n".join(lines) + "\n"


def parse_grant(text: str) -> Grant:
    lines = [dict(word.partition("=")[::2] for word in line.split(" ")) for line in text.split("\n") if line]
    if not lines or "aliquot-grant" not in lines[0]:
        raise InputError("this is not a grant file")
    if lines[0]["aliquot-grant"] != str(VERSION):
        raise InputError("this grant file comes from a newer Aliquot: upgrade to read it")
    fields = {key: value for line in lines if "gpu" not in line for key, value in line.items()}
    try:
        shares = {
            line["gpu"]: Share(
                memory=int(line.get("memory", 0)) or None,
                compute=int(line.get("compute", 0)) or None,
                burst=line.get("burst") == "1",
                priority=Priority(line.get("priority", "normal")),
            )
            for line in lines
            if "gpu" in line
        }
    except ValueError as error:
        raise InputError(f"a share in this grant file is malformed: {error}") from error
    return _check(Grant(fields.get("tenant", ""), unquote(fields.get("name", "")), shares))
