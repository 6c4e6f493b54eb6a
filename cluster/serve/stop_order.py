"""How `baton serve` tells its ingresses to drain, and learns that they have.

The order is a file in the cluster's folder, so it reaches every ingress on any HTTP path, even once Ray is dead.
Each ingress holds a shared lock there until it has drained. One that dies loses the lock, and so is not waited for.
"""

import fcntl
from pathlib import Path
from typing import BinaryIO

import msgspec

FOLDER_VARIABLE = "BATON_CLUSTER_FOLDER"
"""Through which the replicas of a local cluster find its folder."""


class StopOrder(msgspec.Struct, frozen=True):
    reason: str
    """What clients are told."""
    deadline: float
    """When open requests are ended, by `time.monotonic`, which all processes of a host share."""


def write_stop_order(folder: Path, order: StopOrder) -> None:
    draft = folder / "stop.draft"
    draft.write_bytes(msgspec.json.encode(order))
    draft.replace(folder / "stop.json")


def read_stop_order(folder: Path) -> StopOrder | None:
    try:
        return msgspec.json.decode((folder / "stop.json").read_bytes(), type=StopOrder)
    except OSError:  # there is none, or no descriptor is free just now
        return None


def ingress_lock(folder: Path) -> BinaryIO:
    return (folder / "ingresses.lock").open("ab")


def all_drained(folder: Path) -> bool:
    with ingress_lock(folder) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
