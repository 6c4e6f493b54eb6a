import pickle

import pytest
import zmq
from served import eventually

from batonserve import sockets
from batonserve.cluster.local.processes import free_port
from batonserve.cluster.worker.channel import Channel
from batonserve.messages import Release, Released, encode

SECRET = b"s" * 16


@pytest.fixture
def channel():
    opened = []
    yield lambda secret=SECRET, port=0: opened.append(Channel("127.0.0.1", secret, 60, port)) or opened[-1]
    for each in opened:
        if not each._context.closed:
            each.close()


def heard(channel):
    return eventually(lambda: list(channel.receive(0.1)))


def departures(channel):
    return eventually(lambda: list(channel.receive(0.1)) or channel.departed)


def test_messages_go_both_ways_and_each_side_notices_the_others_end(channel):
    near, middle, far = channel(), channel(), channel()
    for sender, receiver in ((near, middle), (middle, far)):
        sender.post(receiver.address, Release("a"))
        ((peer, message),) = heard(receiver)
        receiver.post(peer, Released(message.attempt, True))
        assert heard(sender) == [(receiver.address, Released("a", True))]
    middle.close()
    assert (departures(near), departures(far)) == ({middle.address}, {peer})
    assert not near._outbound and not far._inbound


def test_a_members_bytes_that_are_no_message_are_dropped(channel):
    worker = channel()
    with zmq.Context() as context:
        connection, alarm = sockets.dial(context, worker.address, SECRET)
        for data in (pickle.dumps(Release("x")), b"\x91" * 10**5, encode({"type": "Cancel"}), encode(Release("b"))):
            connection.send(data)
        assert [message for _, message in heard(worker)] == [Release("b")]
        sockets.hang_up(connection, alarm)


@pytest.mark.parametrize("stranger", ["in the clear", "with another secret", "with the listener's public key"])
def test_a_stranger_is_not_heard(channel, stranger):
    worker, member = channel(), channel()
    endpoint, _, name = worker.address.rpartition("/")
    with zmq.Context() as context, context.socket(zmq.DEALER) as connection:
        connection.linger = 0
        if stranger != "in the clear":
            connection.curve_publickey, connection.curve_secretkey = sockets._keys(b"x" * 16, "member")
            known = SECRET if "public key" in stranger else b"x" * 16
            connection.curve_serverkey = sockets._keys(known, f"listener {name}")[0]
        with connection.get_monitor_socket(zmq.EVENT_DISCONNECTED) as alarm:
            connection.connect(endpoint)
            connection.send(encode(Release("stranger")))
            assert alarm.poll(60_000)
            connection.disable_monitor()
    member.post(worker.address, Release("member"))
    assert [message for _, message in heard(worker)] == [Release("member")]


def test_a_later_worker_on_the_same_port_is_not_taken_for_the_earlier(channel):
    near, earlier = channel(), channel(port=(port := free_port()))
    earlier.close()
    later = channel(port=port)
    near.post(earlier.address, Release("for the earlier"))
    assert departures(near) == {earlier.address}
    near.post(later.address, Release("for the later"))
    assert [message for _, message in heard(later)] == [Release("for the later")]
