"""ZeroMQ sockets between the members of a cluster: encrypted, closed to strangers, and quick to notice a peer's end.

The keys come from the cluster's secret. An address is `tcp://HOST:PORT/NAME`, and a listener's key depends on its name,
so that a later worker on the same port is never taken for it.
"""

import hmac
import logging
import secrets
from typing import Any, TypeVar

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from batonserve import messages
from batonserve.messages import Message

MAX_MESSAGE_BYTES = 2**26
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_log = logging.getLogger(__name__)
Socket = TypeVar("Socket", bound=zmq.Socket)


def configure(context: zmq.Context[Any], timeout: float) -> None:
    """A connection ends within `timeout` seconds of its peer's last word, even while both sides are idle."""
    context.set(zmq.MAX_SOCKETS, 2**14)
    options = {
        zmq.LINGER: 0,
        zmq.SNDHWM: 0,
        zmq.RCVHWM: 0,  # a full queue would hold up the heartbeats behind it
        zmq.MAXMSGSIZE: MAX_MESSAGE_BYTES,
        zmq.HEARTBEAT_IVL: int(100 * timeout),
        zmq.HEARTBEAT_TIMEOUT: int(800 * timeout),
        zmq.HANDSHAKE_IVL: int(900 * timeout),
        zmq.CONNECT_TIMEOUT: int(900 * timeout),
    }
    for option, value in options.items():
        context.setsockopt(option, value)


class Listener:
    def __init__(self, context: zmq.Context[Any], host: str, port: int, secret: bytes) -> None:
        """Port 0 is any. A context can have one listener."""
        self._member = _keys(secret, "member")[0]
        self._doorman = ThreadAuthenticator(context)
        self._doorman.start()
        self._doorman.configure_curve_callback(credentials_provider=self)
        name, self.socket = secrets.token_hex(4), context.socket(zmq.ROUTER)
        self.socket.router_mandatory = self.socket.curve_server = True
        self.socket.curve_secretkey = _keys(secret, f"listener {name}")[1]
        self.socket.bind(f"tcp://{host}:{port or '*'}")
        self.address = f"{self.socket.getsockopt_string(zmq.LAST_ENDPOINT)}/{name}"

    def callback(self, _domain: str, key: bytes) -> bool:
        """What the authenticator asks about each peer."""
        return hmac.compare_digest(key, self._member)

    def close(self) -> None:
        self._doorman.stop()
        self.socket.close(linger=500)


def dial(context: zmq.Context[Socket], address: str, secret: bytes) -> tuple[Socket, Socket]:
    """A connection, and an alarm that becomes readable when the connection fails or ends. Then `hang_up`."""
    endpoint, _, name = address.rpartition("/")
    connection = context.socket(zmq.DEALER)
    connection.curve_publickey, connection.curve_secretkey = _keys(secret, "member")
    connection.curve_serverkey = _keys(secret, f"listener {name}")[0]
    alarm = connection.get_monitor_socket(_ENDINGS, f"inproc://{secrets.token_hex(8)}")
    connection.connect(endpoint)
    return connection, alarm


def hang_up(connection: Socket, alarm: Socket) -> None:
    connection.disable_monitor()
    alarm.close()
    connection.close()


def read(data: bytes) -> Message | None:
    try:
        return messages.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        _log.warning("Dropped a message that is not ours (%s)", type(error).__name__)
        return None


def _keys(secret: bytes, holder: str) -> tuple[bytes, bytes]:
    """Public and private."""
    private = z85.encode(hmac.digest(secret, f"baton-channel 1 {holder}".encode(), "sha256"))
    return zmq.curve_public(private), private
