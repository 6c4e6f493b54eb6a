"""A worker's sockets: one that ingresses and readers connect to, and one for each prefill worker that it asks."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator

import msgspec
import zmq

from batonserve import messages
from batonserve.messages import Message

MAX_MESSAGE_BYTES = 2**26
_log = logging.getLogger(__name__)


class Channel:
    """A peer is named by its `tcp://` address if we connected to it, and by its routing id if it connected to us."""

    def __init__(self, host: str) -> None:
        self.departed: set[str] = set()
        """Peers whose connection was found closed."""
        self._context = zmq.Context()
        for option, value in ((zmq.LINGER, 0), (zmq.SNDHWM, 0), (zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)):
            self._context.setsockopt(option, value)
        self._listener = self._context.socket(zmq.ROUTER)
        self._listener.router_mandatory = True
        self._listener.bind(f"tcp://{host}:*")
        self.address: str = self._listener.getsockopt_string(zmq.LAST_ENDPOINT)
        self._outbound: dict[str, zmq.Socket] = {}
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller = zmq.Poller()
        self._poller.register(self._listener, zmq.POLLIN)
        self._poller.register(self._alarm, zmq.POLLIN)

    def wake(self) -> None:
        """End a `receive` that is waiting. Safe from any thread."""
        os.eventfd_write(self._alarm, 1)

    def post(self, peer: str, message: Message) -> None:
        """Never blocks. A message may be lost, which is why every wait has a deadline."""
        try:
            if peer.startswith("tcp://"):
                self._connection(peer).send(messages.encode(message), zmq.NOBLOCK)
            else:
                self._listener.send_multipart([bytes.fromhex(peer), messages.encode(message)], zmq.NOBLOCK)
        except (zmq.ZMQError, ValueError):
            self.departed.add(peer)

    def receive(self, timeout: float) -> Iterator[tuple[str, Message]]:
        """Wait up to `timeout` seconds for the first message, and give all that have arrived."""
        for source, _ in self._poller.poll(math.ceil(timeout * 1e3)):
            if source == self._alarm:
                os.eventfd_read(self._alarm)
                continue
            with contextlib.suppress(zmq.Again):
                while frames := source.recv_multipart(zmq.NOBLOCK):
                    peer = frames[0].hex() if source is self._listener else source.getsockopt_string(zmq.LAST_ENDPOINT)
                    try:
                        yield peer, messages.decode(frames[-1])
                    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
                        _log.warning("Dropped a message that is not ours (%s)", type(error).__name__)

    def close(self) -> None:
        self._context.destroy()
        os.close(self._alarm)

    def _connection(self, address: str) -> zmq.Socket:
        if address not in self._outbound:
            connection = self._context.socket(zmq.DEALER)
            connection.connect(address)
            self._poller.register(connection, zmq.POLLIN)
            self._outbound[address] = connection
        return self._outbound[address]
