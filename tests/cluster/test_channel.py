import pickle

import zmq
from served import eventually

from batonserve.cluster.channel import Channel
from batonserve.messages import Release, Released, encode


def test_messages_go_both_ways_and_strangers_bytes_are_dropped():
    near, far = Channel("127.0.0.1"), Channel("127.0.0.1")
    near.post(far.address, Release("a"))
    ((peer, message),) = eventually(lambda: list(far.receive(1)))
    far.post(peer, Released(message.attempt, True))
    assert eventually(lambda: list(near.receive(1))) == [(far.address, Released("a", True))]

    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(far.address)
        for data in (
            b"",
            pickle.dumps(Release("x")),
            b"\x91" * 10**5,
            encode({"type": "Cancel"}),
            encode(Release("b")),
        ):
            stranger.send(data)
        assert [message for _, message in eventually(lambda: list(far.receive(1)))] == [Release("b")]

    near.close()
    assert eventually(lambda: list(far.receive(0)) or far.post(peer, Release("a")) or far.departed) == {peer}
    far.close()
