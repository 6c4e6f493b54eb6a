"""The choice of workers, and of requests to move."""

import pytest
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
from batonserve.scaling import Scaling
from batonserve.step_costs import StepCosts

POLICY = Policy(CacheLayout(10), min_remote_tokens=16, min_load_score=500)
STRICT, FLEXIBLE = Scaling(strict_pools=True), Scaling()
MIXTURE = StepCosts((1, 64, 4096), (0.005, 0.1, 0.2), 0, 0)
"""A step of 50 ms has room for 30 rows, and so for streams but for no prompt."""


def member(name, load=0.0, cached=0, **changes):
    return Member(report(name, load, **changes), cached_blocks=cached)


def placed(members, known=100, scaling=STRICT, to_generate=10, **needs):
    placement = place(members, known, to_generate, POLICY, Needs(scaling=scaling, **needs))
    return [share.member.report.id for share in placement.shares] + [placement.donor] * bool(placement.donor)


def test_the_least_loaded_of_each_pool():
    members = [member("decode-a", streams=9), member("decode-b"), member("prefill-a", 10), member("prefill-b", 90)]
    assert placed(members) == ["decode-b", "prefill-a"]
    assert placed(members, known=16) == placed(members[:2]) == ["decode-b"]
    assert placed(members[2:]) == ["prefill-a"]
    assert placed(members, avoid={"decode-b", "prefill-a"}) == ["decode-a", "prefill-b"]
    assert place([], 100, 10, POLICY, Needs()) is None


def test_a_cached_prefix_is_worth_the_time_to_read_it_and_is_otherwise_lent():
    assert placed([member("decode-a"), member("decode-b", 9, cached=8)]) == ["decode-b"]
    assert placed([member("decode-a"), member("decode-b", 20, cached=8)]) == ["decode-a", Donor("decode-b", 80)]
    assert placed([member("decode-a"), member("decode-b", cached=8)], avoid={"decode-b"})[1] == Donor("decode-b", 80)
    sources = [member("prefill-a"), member("prefill-b", 3, cached=4)]
    assert placed([member("decode-a"), *sources]) == ["decode-a", "prefill-b"]
    assert placed([member("decode-a", cached=6), *sources]) == ["decode-a", "prefill-b", Donor("decode-a", 60)]
    shares = place([member("decode-a"), *sources], 100, 10, POLICY, Needs(scaling=STRICT)).shares
    assert [(round(share.cost_ms), share.stream_tokens) for share in shares] == [(0, 100), (60, 0)]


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
    changes = {
        "decode-a": {"blocks_held": 81, "streams": 9},
        "decode-b": {"blocks_wanted": 90, "streams": 1},
        "prefill-a": {},
    }
    changes |= {"decode-d": {"streams": 2, "seats": 2}, "decode-slow": {"streams": 50}}
    unfit = [member(name, blocks_total=100, **change) for name, change in changes.items()]
    assert place(unfit, 100, 10, POLICY, Needs(room=True, scaling=STRICT)) is None
    assert placed(unfit, scaling=FLEXIBLE, room=True) == ["prefill-a"]
    assert placed([*unfit, member("decode-c", 999, blocks_total=100, waiting=1)], room=True) == ["decode-c"]


def test_kv_pressure_raises_the_score_of_a_busy_worker_only():
    assert load_score(0, 1, 1) == 0 < load_score(10, 1, 0.1) < load_score(10, 1, 0.9)


def test_waiting_requests_move_only_from_past_the_threshold_to_a_like_worker_with_no_queue():
    def moved(source, *others, strict_pools=True):
        stalled = [(str(index), Placement(Share(source, 100), None, None)) for index in range(20)]
        return len(choose_moves([source, *others], stalled, POLICY, strict_pools))

    busy, idle = member("decode-a", 2000, waiting=19), member("decode-b")
    assert moved(busy, idle) == 7  # until a move would no longer halve the wait
    assert moved(member("decode-a", 2000, waiting=2), idle) == 2
    assert moved(member("decode-a", 500, waiting=19), idle) == moved(member("decode-a", 2000), idle) == 0
    unfit = member("decode-c", waiting=1), member("prefill-a"), member("decode-d", model_fingerprint="other")
    assert moved(busy, *unfit) == 0
    assert moved(busy, *unfit, strict_pools=False) == 7


def test_a_request_leaves_the_prefill_queue_too():
    members = [member("decode-a"), member("prefill-a", 900, waiting=3), member("prefill-b")]
    placement = Placement(Share(members[0], 10), Share(members[1], 300), None)
    assert choose_moves(members, [("x", placement), ("y", placement)], POLICY, True) == [("x", "prefill")]


def test_a_pooled_prompt_goes_whole_to_the_soonest_worker_and_in_strict_pools_to_a_prefill_worker():
    members = [member("prefill-free", 500), member("prefill-busy", 900), member("decode-idle")]
    names = [each.report.id for each in members]
    for index, chosen in enumerate(names):
        assert placed(members, to_generate=0, avoid=names[:index], pooling=True) == [chosen]
    assert placed(members, scaling=FLEXIBLE, to_generate=0, pooling=True) == ["decode-idle"]


def test_a_worker_with_slack_does_both_parts_whatever_its_role():
    for idle, busy in [("prefill-a", "decode-a"), ("decode-a", "prefill-a")]:
        assert placed([member(idle, streams=2), member(busy, 400)], scaling=FLEXIBLE) == [idle]


def test_idle_workers_take_turns_though_their_costs_differ_a_little():
    members = [member(f"decode-{n}", costs=StepCosts((1, 2), (0.001, 0.002 + n / 1e5), 0, 0)) for n in range(3)]
    for _ in range(6):
        share = place(members, 100, 10, POLICY, Needs()).decode
        share.member.claims_made += 1
    assert [each.claims_made for each in members] == [2, 2, 2]


def test_streams_are_kept_off_a_worker_that_they_would_make_too_slow_for_prompts():
    def split(*streams):
        names = "prefill-a", "prefill-b", "decode-a", "decode-b"
        sizes = {"costs": MIXTURE, "step_rows": 2048, "prompt_rows": 2048}
        members = [member(name, streams=count, **sizes) for name, count in zip(names, streams, strict=True)]
        return placed(members, 2000, FLEXIBLE)

    assert split(0, 0, 0, 0) == ["decode-a"]
    assert split(0, 0, 3, 9) == ["decode-b", "prefill-a"]
    assert split(0, 0, 3, 30) == ["decode-a", "prefill-a"]
    assert split(0, 0, 0, 30) == ["decode-b", "prefill-a"]  # a stream there will end before the first token is late
    assert split(0, 0, 0, 60) == ["decode-a"]
    assert split(0, 4, 30, 30) == ["prefill-b", "prefill-a"]


def test_a_prompt_is_computed_where_there_is_no_seat_for_its_answer_only_if_that_is_sooner():
    full = member("decode-a", streams=4, seats=4)
    assert placed([full, member("decode-b", 20)], scaling=FLEXIBLE) == ["decode-b"]
    assert placed([full, member("decode-b", 2000)], scaling=FLEXIBLE) == ["decode-b", "decode-a"]


def test_claims_count_before_the_reports_show_them():
    members = [member("decode-a", blocks_total=30), member("decode-b", 200)]
    chosen = []
    for _ in range(3):
        share = place(members, 100, 10, POLICY, Needs()).decode
        share.member.add_claim(0, share.stream_tokens)
        chosen.append(share.member.report.id)
    assert chosen == ["decode-a", "decode-a", "decode-b"]


def test_an_objective_that_nobody_can_meet_leaves_the_load_balanced():
    members = [member("decode-a", streams=90), member("decode-b", streams=60), member("prefill-a", streams=120)]
    assert placed(members, scaling=FLEXIBLE) == ["decode-b"]


def test_a_long_prompt_is_given_three_times_its_own_prefill():
    limits = [place([member("decode-a")], known, 10, POLICY, Needs()).objectives.first_token for known in (10, 1000)]
    assert limits == pytest.approx([0.5, 3])


def test_scoring_takes_the_prefill_pool_and_spares_streams():
    scoring = {"to_generate": 1, "scores_prompt": True, "only_scores": True}
    busy, idle = member("decode-a", streams=2, cached=9), member("decode-b")
    for scaling in (STRICT, FLEXIBLE):
        assert placed([busy, idle, member("prefill-a", 50)], scaling=scaling, **scoring) == ["prefill-a"]
        assert placed([busy, idle], scaling=scaling, **scoring) == ["decode-b"]
        assert placed([busy], scaling=scaling, **scoring) == ["decode-a"]
    late = member("prefill-a", 1e6)
    assert placed([busy, idle, late], **scoring) == placed([busy, late], scaling=FLEXIBLE, **scoring) == ["prefill-a"]
    assert placed([busy, idle, late], scaling=FLEXIBLE, **scoring) == ["decode-b"]

    placement = place([busy, late], 100, 1, POLICY, Needs(scores_prompt=True, only_scores=True))
    assert placement.decode.stream_tokens == 0
    queued = member("prefill-a", 1e6, waiting=1)
    assert choose_moves([busy, queued], [("a", placement)], POLICY, False) == []
    assert choose_moves([idle, queued], [("a", placement)], POLICY, False) == [("a", "decode")]


def test_a_prompt_that_would_be_split_is_scored_by_its_source_and_then_moves_on():
    members = [member("decode-a"), member("prefill-a")]
    placement = place(members, 100, 10, POLICY, Needs(scores_prompt=True, scaling=STRICT))
    assert [share.member for share in placement.shares] == members[1:] and placement.moves_on
    assert placed(members, known=16, scores_prompt=True) == ["decode-a"]


def test_a_later_answer_borrows_from_the_first_ones_worker_before_the_index_knows():
    first, other, source = member("decode-a", streams=99), member("decode-b"), member("prefill-a")
    assert placed([first, other, source]) == ["decode-b", "prefill-a"]
    for listed in ([first, other, source], [other, source]):
        assert placed(listed, sibling=first.report) == ["decode-b", Donor("decode-a", 90)]
    assert placed([first, source], sibling=first.report) == ["decode-a"]
