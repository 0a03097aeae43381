"""How an item fared on one node."""

from enum import StrEnum

import msgspec


class ItemState(StrEnum):
    APPLIED = "Applied"
    """In place and live."""
    PENDING = "Pending"
    """Not tried yet, or only planned."""
    WAITING_FOR_DRAIN = "WaitingForDrain"
    """It changes the driver, which needs the node's turn in a rolling upgrade."""
    REBOOT_REQUIRED = "RebootRequired"
    REVERTED = "Reverted"
    FAILED = "Failed"


class Change(msgspec.Struct, frozen=True):
    summary: str
    diff: str = ""


class ItemReport(msgspec.Struct):
    name: str
    state: ItemState = ItemState.PENDING
    message: str = ""
    """The cause, unless all is well."""
    changes: list[Change] = []
    warnings: list[str] = []
