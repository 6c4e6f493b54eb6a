"""The table of transports."""

from batonserve.errors import BatonError
from batonserve.kvtransfer.cuda_ipc import CudaIpc
from batonserve.kvtransfer.shm import SharedMemory
from batonserve.kvtransfer.transport import MappedTransport

# For each device, the transports that can hold its pool, best first.
_TRANSPORTS: dict[str, list[type[MappedTransport]]] = {"cpu": [SharedMemory], "cuda": [CudaIpc]}


def choose_transport(name: str, device: str) -> type[MappedTransport]:
    for transport in _TRANSPORTS[device]:
        if name in ("auto", transport.name):
            return transport
    known = ", ".join(transport.name for transport in _TRANSPORTS[device])
    raise BatonError(f"--kv-transport {name} cannot move KV on the device {device}. Use auto or {known}.")
