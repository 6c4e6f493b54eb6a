"""Where a request for an embedding or a score goes, and when it is deferred."""

from reports import report

from batonserve.engine.cache.layout import CacheLayout
from batonserve.router.dispatch.admission import has_slack
from batonserve.router.dispatch.placement import Needs, Policy, place
from batonserve.router.registry.interface import Member
from batonserve.scaling import Scaling

POLICY = Policy(CacheLayout(16), 16, 0)


def test_it_goes_whole_to_the_least_loaded_prefill_worker_or_else_to_any():
    names = ["prefill-free", "prefill-busy", "decode-idle"]
    members = [Member(report(name, load)) for name, load in zip(names, (500, 900, 0), strict=True)]
    for index, chosen in enumerate(names):
        placement = place(members, 100, 0, POLICY, Needs(avoid=names[:index], pooling=True))
        assert [share.member.report.id for share in placement.shares] == [chosen]


def test_only_queued_tokens_defer_it_and_not_taken_seats():
    def slack(pooling, **fields):
        members = [Member(report("prefill-a", blocks_total=99, seats=4, running=4, waiting=20, **fields))]
        return has_slack(place(members, 10, 0, POLICY, Needs(pooling=pooling)), 1, Scaling())

    assert slack(pooling=True)
    assert not slack(pooling=False)
    assert not slack(pooling=True, queued_tokens=10**6)
