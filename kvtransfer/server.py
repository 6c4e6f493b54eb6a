"""The owner's side of an endpoint: it admits readers, and gives each a thread."""

import contextlib
import socket
import threading
from collections.abc import Mapping
from typing import Protocol

from batonserve.kvtransfer.connection import Connection, Note, Refusal
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.transport import Options
from batonserve.messages import PoolDescriptor, PoolLayout

MAX_STRANGERS = 64
"""Connections that have not proved themselves yet. One more closes the oldest."""


class Open(Note):
    transport: str


class Opened(Note):
    layout: PoolLayout


class Service(Protocol):
    def serve(self, connection: Connection) -> None:
        """A transport's side at the owner, or whatever else a reader may open by name."""


class Server:
    def __init__(
        self, name: str, layout: PoolLayout, secret: bytes, transports: Mapping[str, Service], options: Options
    ) -> None:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        try:
            self._listener = socket.create_server((options.host, options.port), family=family, backlog=1024)
        except (OSError, OverflowError) as error:
            raise TransferError(f"Cannot listen for KV readers on {options.host}: {error}") from None
        self.descriptor = PoolDescriptor(name, options.host, self._listener.getsockname()[1], layout)
        self._secret = secret
        self._transports = transports
        self._timeout = options.timeout
        self._lock = threading.Lock()
        self._readers: dict[Connection, threading.Thread] = {}
        self._strangers: dict[Connection, None] = {}  # oldest first
        self._closing = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="kv-accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closing.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            readers = dict(self._readers)
        for connection, thread in readers.items():
            connection.interrupt()
            thread.join()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                connection = Connection(self._listener.accept()[0], self._timeout)
            except OSError:  # closed, or out of files for now
                self._closing.wait(0.1)
                continue
            with self._lock:
                if len(self._strangers) >= MAX_STRANGERS:
                    oldest = next(iter(self._strangers))
                    del self._strangers[oldest]
                    oldest.interrupt()
                self._strangers[connection] = None
                thread = self._readers[connection] = threading.Thread(
                    target=self._serve, args=[connection], daemon=True
                )
                thread.start()

    def _serve(self, connection: Connection) -> None:
        try:
            connection.admit(self._secret, self.descriptor.name)
            with self._lock:
                self._strangers.pop(connection, None)
            if not (transport := self._transports.get(connection.receive(Open).transport)):
                raise TransferError(f"it has only {', '.join(self._transports)}")
            connection.send(Opened(self.descriptor.layout))
            transport.serve(connection)
        except (TransferError, OSError) as error:
            with contextlib.suppress(OSError):
                if isinstance(error, TransferError):
                    connection.send(Refusal(str(error)))
        finally:
            with self._lock:
                self._strangers.pop(connection, None)
                del self._readers[connection]
                connection.close()
