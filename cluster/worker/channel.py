"""A worker's sockets: one that ingresses and readers connect to, and one for each worker that it asks for KV."""

import contextlib
import math
import os
import time
from collections.abc import Iterator

import zmq

from batonserve import messages, sockets
from batonserve.messages import Message

_KNOCK_SECONDS = 1.0


class Doorbell:
    """Ends a channel's wait, from any thread. It stays open for as long as it lives, since one may ring it late."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "rb", 0)
        self.descriptor = self._file.fileno()

    def ring(self) -> None:
        os.eventfd_write(self.descriptor, 1)


class Channel:
    """A peer is named by its address if we connected to it, and by its routing id if it connected to us."""

    def __init__(self, host: str, secret: bytes, timeout: float, port: int = 0, bell: Doorbell | None = None) -> None:
        self.departed: set[str] = set()
        """Peers whose connection has ended, could not be made, or was silent for `timeout` seconds."""
        self._secret = secret
        self._context = zmq.Context()
        sockets.configure(self._context, timeout)
        self._listener = sockets.Listener(self._context, host, port, secret)
        self.address = self._listener.address
        self._inbound: set[str] = set()
        self._outbound: dict[str, tuple[zmq.Socket, zmq.Socket]] = {}  # address: (connection, alarm)
        self._addresses: dict[zmq.Socket, str] = {}
        self._knocked = 0.0
        self._bell = bell or Doorbell()
        self._poller = zmq.Poller()
        self._poller.register(self._listener.socket, zmq.POLLIN)
        self._poller.register(self._bell.descriptor, zmq.POLLIN)

    def wake(self) -> None:
        """End a `receive` that is waiting. Safe from any thread."""
        self._bell.ring()

    def post(self, peer: str, message: Message) -> None:
        """Never blocks. A message may be lost, which is why every wait has a deadline."""
        self._send(peer, messages.encode(message))

    def receive(self, timeout: float) -> Iterator[tuple[str, Message]]:
        """Wait up to `timeout` seconds for the first message, and give all that have arrived."""
        ended = []
        for source, _ in self._poller.poll(math.ceil(timeout * 1e3)):
            address = self._addresses.get(source)
            if source == self._bell.descriptor:
                os.eventfd_read(source)
            elif address and source is self._outbound[address][1]:
                ended.append(address)
            else:
                yield from self._read(source, address)
        for address in ended:
            self._hang_up(address)
        if (now := time.monotonic()) > self._knocked + _KNOCK_SECONDS:
            self._knocked = now
            for peer in list(self._inbound):  # a listener learns who has left only by sending
                self._send(peer, b"")

    def close(self) -> None:
        for address in list(self._outbound):
            self._hang_up(address)
        self._listener.close()
        self._context.term()

    def _read(self, source: zmq.Socket, address: str | None) -> Iterator[tuple[str, Message]]:
        with contextlib.suppress(zmq.Again):
            while frames := source.recv_multipart(zmq.NOBLOCK):
                if not (peer := address):
                    self._inbound.add(peer := frames[0].hex())
                if frames[-1] and (message := sockets.read(frames[-1])):
                    yield peer, message

    def _send(self, peer: str, data: bytes) -> None:
        try:
            if peer.startswith("tcp://"):
                self._connection(peer).send(data, zmq.NOBLOCK)
            else:
                self._listener.socket.send_multipart([bytes.fromhex(peer), data], zmq.NOBLOCK)
        except (zmq.ZMQError, ValueError):
            self._inbound.discard(peer)
            self.departed.add(peer)

    def _connection(self, address: str) -> zmq.Socket:
        if address not in self._outbound:
            self._outbound[address] = sockets.dial(self._context, address, self._secret)
            for socket in self._outbound[address]:
                self._poller.register(socket, zmq.POLLIN)
                self._addresses[socket] = address
        return self._outbound[address][0]

    def _hang_up(self, address: str) -> None:
        for socket in self._outbound[address]:
            self._poller.unregister(socket)
            del self._addresses[socket]
        sockets.hang_up(*self._outbound.pop(address))
        self.departed.add(address)
