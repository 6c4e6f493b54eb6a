"""How a transfer fails."""

from batonserve.errors import BatonError


class TransferError(BatonError):
    """After a read that failed, the blocks that it was aimed at hold anything."""
