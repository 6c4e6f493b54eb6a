"""An RDMA port and its reliable queue pairs, through pyverbs. Importing this needs pyverbs."""

import contextlib
import importlib
import importlib.util
import ipaddress
import secrets
import time
from collections.abc import Iterator
from typing import Any

from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ, cqe_status_to_str
from pyverbs.device import Context, get_device_list
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.connection import Note
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.transport import Options

# Later releases moved the constants.
_enums = importlib.import_module(
    "pyverbs.enums" if importlib.util.find_spec("pyverbs.enums") else "pyverbs.libibverbs_enums"
)
_DEPTH = 256
_RETRIES = 6
"""With 7, Soft-RoCE retries a dead peer for ever."""
_ACK_TIMEOUT = 16
"""4.096 µs times 2 to this power, or 0.27 s."""
_POLL_SECONDS = 2e-5


class QueueAddress(Note):
    gid: str
    lid: int
    number: int
    first_packet: int
    mtu: int
    reads: int
    """How many may be in flight."""


@contextlib.contextmanager
def _failing(action: str) -> Iterator[None]:
    try:
        yield
    except PyverbsError as error:
        raise TransferError(f"cannot {action}: {error}") from None


class Port:
    def __init__(self, options: Options) -> None:
        with _failing("open an RDMA device"):
            self.context, self.number = _find_port(options.rdma_device)
            self.attributes = self.context.query_port(self.number)
            self.limits = self.context.query_device()
            self.domain = PD(self.context)
        with _failing(f"find the GID of {self.context.name}"):
            self.gid_index = self._best_gid(options.host) if options.rdma_gid_index is None else options.rdma_gid_index
            self.gid: str = self.context.query_gid_ex(self.number, self.gid_index).gid_str()

    def register(self, memory: Tensor) -> Any:
        """Peers can read it, and never write."""
        access = _enums.IBV_ACCESS_LOCAL_WRITE | _enums.IBV_ACCESS_REMOTE_READ
        with _failing(f"register {memory.nbytes} bytes"):
            return MR(self.domain, memory.nbytes, access, address=memory.address)

    def _best_gid(self, host: str) -> int:
        """RoCE v2 crosses routers, and its IPv4 GID is the one that does so on most networks."""

        def merit(entry: Any) -> tuple[bool, ...]:
            address = ipaddress.IPv6Address(entry.gid_str())
            ours = str(address.ipv4_mapped or address) == host
            return entry.gid_type == _enums.IBV_GID_TYPE_ROCE_V2, ours, bool(address.ipv4_mapped)

        table = self.context.query_gid_table(self.attributes.gid_tbl_len * self.limits.phys_port_cnt)
        if not (entries := [entry for entry in table if entry.port_num == self.number]):
            raise TransferError(f"{self.context.name} has no GID")
        return int(max(entries, key=merit).gid_index)


class QueuePair:
    def __init__(self, port: Port) -> None:
        self._port = port
        with _failing("make a queue pair"):
            self._completions = completions = CQ(port.context, _DEPTH)
            wanted = QPInitAttr(_enums.IBV_QPT_RC, scq=completions, rcq=completions, cap=QPCap(_DEPTH), sq_sig_all=0)
            self._pair = QP(port.domain, wanted)
        reads = min(port.limits.max_qp_rd_atom, port.limits.max_qp_init_rd_atom, 16)
        self.address = QueueAddress(
            port.gid, port.attributes.lid, self._pair.qp_num, secrets.randbits(24), port.attributes.active_mtu, reads
        )

    def connect(self, theirs: QueueAddress, readable: bool) -> None:
        port, ours, wanted = self._port, self.address, QPAttr()
        with _failing("connect the queue pair"):
            route = GlobalRoute(GID(theirs.gid), sgid_index=port.gid_index, hop_limit=64)
            wanted.ah_attr = AHAttr(dlid=theirs.lid, is_global=1, port_num=port.number, gr=route)
            wanted.port_num, wanted.path_mtu = port.number, min(ours.mtu, theirs.mtu)
            wanted.qp_access_flags = _enums.IBV_ACCESS_REMOTE_READ if readable else 0
            wanted.dest_qp_num, wanted.rq_psn, wanted.sq_psn = theirs.number, theirs.first_packet, ours.first_packet
            wanted.max_rd_atomic = wanted.max_dest_rd_atomic = min(ours.reads, theirs.reads)
            wanted.timeout, wanted.retry_cnt, wanted.rnr_retry, wanted.min_rnr_timer = _ACK_TIMEOUT, _RETRIES, 0, 12
            self._pair.to_rts(wanted)

    def read(self, spans: list[tuple[int, int, int]], our_key: int, their_key: int, timeout: float) -> None:
        """Spans are (our address, their address, bytes). After a failure, only `close` stops the NIC's writes."""
        for start in range(0, len(spans), _DEPTH):
            self._post(spans[start : start + _DEPTH], our_key, their_key)
            deadline = time.monotonic() + timeout
            # pyverbs waits for a completion with the GIL held, so we poll.
            while not (ended := self._completions.poll()[1]):
                if time.monotonic() > deadline:
                    raise TransferError(f"an RDMA read did not end within {timeout:g} s")
                time.sleep(_POLL_SECONDS)
            if status := ended[0].status:
                raise TransferError(f"an RDMA read failed: {cqe_status_to_str(status)}")

    def close(self) -> None:
        self._pair.close()
        self._completions.close()

    def _post(self, spans: list[tuple[int, int, int]], our_key: int, their_key: int) -> None:
        """One chain, of which only the last request, or one that fails, reports."""
        with contextlib.ExitStack() as made, _failing("post an RDMA read"):  # pyverbs leaks what is not closed
            chain = None
            for ours, theirs, size in reversed(spans):
                part, flags = made.enter_context(SGE(ours, size, our_key)), 0 if chain else _enums.IBV_SEND_SIGNALED
                chain = SendWR(opcode=_enums.IBV_WR_RDMA_READ, num_sge=1, sg=[part], send_flags=flags, next_wr=chain)
                made.enter_context(chain).set_wr_rdma(their_key, theirs)
            self._pair.post_send(chain)


def _find_port(wanted: str | None) -> tuple[Any, int]:
    names = [device.name.decode() for device in get_device_list()]
    for name in names:
        context = Context(name=name)
        for number in range(1, context.query_device().phys_port_cnt + 1):
            active = context.query_port(number).state == _enums.IBV_PORT_ACTIVE
            if active and wanted in (None, name, f"{name}:{number}"):
                return context, number
        context.close()
    raise TransferError(f"{wanted or 'RDMA'} has no active port. The devices are: {', '.join(names) or 'none'}")
