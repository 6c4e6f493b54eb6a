"""The choice of workers, and of requests to move."""

from reports import report

from batonserve.engine.cache.layout import CacheLayout
from batonserve.messages import Donor
from batonserve.router.dispatch.placement import (
    Needs,
    Placement,
    Policy,
    Share,
    choose_moves,
    is_exact,
    load_score,
    place,
)
from batonserve.router.registry.interface import Member

POLICY = Policy(CacheLayout(10), min_remote_tokens=16, min_load_score=500)


def member(name, load=0.0, cached=0, **changes):
    return Member(report(name, load, **changes), cached_blocks=cached)


def placed(members, known=100, **needs):
    placement = place(members, known, 10, POLICY, Needs(**needs))
    return [share.member.report.id for share in placement.shares] + [placement.donor] * bool(placement.donor)


def test_the_least_loaded_of_each_pool():
    members = [member("decode-a", 9), member("decode-b", 5), member("prefill-a", 1), member("prefill-b", 2)]
    assert placed(members) == ["decode-b", "prefill-a"]
    assert placed(members, known=16) == placed(members[:2]) == ["decode-b"]
    assert placed(members[2:]) == ["prefill-a"]
    assert placed(members, avoid={"decode-b", "prefill-a"}) == ["decode-a", "prefill-b"]
    assert place([], 100, 10, POLICY, Needs()) is None


def test_a_cached_prefix_is_worth_the_time_to_compute_it_and_is_otherwise_lent():
    assert placed([member("decode-a"), member("decode-b", 79, cached=8)]) == ["decode-b"]
    assert placed([member("decode-a"), member("decode-b", 81, cached=8)]) == ["decode-a", Donor("decode-b", 80)]
    assert placed([member("decode-a"), member("decode-b", cached=8)], avoid={"decode-b"})[1] == Donor("decode-b", 80)
    sources = [member("prefill-a"), member("prefill-b", 30, cached=4)]
    assert placed([member("decode-a"), *sources]) == ["decode-a", "prefill-b"]
    assert placed([member("decode-a", cached=6), *sources]) == ["decode-a", "prefill-b", Donor("decode-a", 60)]
    shares = place([member("decode-a"), *sources], 100, 10, POLICY, Needs()).shares
    assert [share.cost_ms for share in shares] == [11, 59]


def test_a_prompt_that_is_mostly_cached_anywhere_skips_the_prefill_pool():
    assert placed([member("decode-a", cached=9), member("prefill-a")]) == ["decode-a"]
    assert placed([member("decode-a"), member("prefill-a", cached=9)]) == ["decode-a", Donor("prefill-a", 90)]


def test_fingerprints():
    decoder, stranger = member("decode-a"), member("prefill-a", cached=5, model_fingerprint="other")
    cousin, twin = member("prefill-b", cached=5, numerics_fingerprint="other"), member("prefill-c", 99)
    assert placed([decoder, stranger]) == ["decode-a"]
    assert placed([decoder, cousin]) == ["decode-a"]
    assert placed([decoder, cousin, twin]) == ["decode-a", "prefill-c"]
    assert [is_exact([decoder, other]) for other in (twin, cousin, stranger)] == [True, False, False]


def test_a_request_that_is_under_way_keeps_its_weights_and_if_it_can_its_arithmetic():
    other, cousin = member("decode-a", model_fingerprint="other"), member("decode-b", 1, numerics_fingerprint="other")
    assert placed([other, cousin, member("decode-c", 99)], weights="m", numerics="n") == ["decode-c"]
    assert placed([other, cousin], weights="m", numerics="n") == ["decode-b"]
    assert place([other], 100, 10, POLICY, Needs(weights="m")) is None


def test_a_draining_worker_gets_no_share_and_lends_nothing():
    leaving = [member(name, cached=9, state="draining") for name in ("decode-a", "prefill-a")]
    assert placed([*leaving, member("decode-b", 999)]) == ["decode-b"]


def test_a_shed_request_needs_a_decode_worker_with_room_after_its_queue():
    changes = {"decode-a": {"blocks_held": 80, "running": 9}, "decode-b": {"waiting": 14}, "prefill-a": {}}
    changes["decode-d"] = {"running": 1, "waiting": 1, "seats": 2}
    unfit = [member(name, blocks_total=100, **change) for name, change in changes.items()]
    assert place(unfit, 100, 10, POLICY, Needs(room=True)) is None
    assert placed([*unfit, member("decode-c", 999, blocks_total=100, waiting=1)], room=True) == ["decode-c"]


def test_kv_pressure_raises_the_score_of_a_busy_worker_only():
    assert load_score(0, 1, 1) == 0 < load_score(10, 1, 0.1) < load_score(10, 1, 0.9)


def test_waiting_requests_move_only_from_past_the_threshold_to_a_like_worker_with_no_queue():
    def moved(source, *others):
        stalled = [(str(index), Placement(Share(source, 100), None, None)) for index in range(20)]
        return len(choose_moves([source, *others], stalled, POLICY))

    busy, idle = member("decode-a", 2000, waiting=19), member("decode-b")
    assert moved(busy, idle) == 7  # until a move would no longer halve the wait
    assert moved(member("decode-a", 2000, waiting=2), idle) == 2
    assert moved(member("decode-a", 500, waiting=19), idle) == moved(member("decode-a", 2000), idle) == 0
    unfit = member("decode-c", waiting=1), member("prefill-a"), member("decode-d", model_fingerprint="other")
    assert moved(busy, *unfit) == 0


def test_a_request_leaves_the_prefill_queue_too():
    members = [member("decode-a"), member("prefill-a", 900, waiting=3), member("prefill-b")]
    placement = Placement(Share(members[0], 10), Share(members[1], 300), None)
    assert choose_moves(members, [("x", placement), ("y", placement)], POLICY) == [("x", "prefill")]
