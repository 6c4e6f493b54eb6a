"""Who reads a push from whom."""

from collections import Counter

from reports import report

from batonserve.messages import ReceiveWeights, WeightsSender
from batonserve.router.control.weight_checks import Passed, _Relay


def test_the_trainer_and_each_host_are_sent_to_once_and_the_hosts_that_have_them_double():
    def worker(index):
        name = f"decode-{index}"
        held = {"hash": WeightsSender(name, f"host-{index // 2}", 1)}
        return report(name, host=f"host-{index // 2}", weights_held=held)

    workers = list(map(worker, range(32)))
    relay = _Relay(workers[0], ReceiveWeights("t", WeightsSender("trainer", "elsewhere", 1), 60, None, b"secret"))
    passed, arrivals, rounds = {}, Counter(), 0
    while len(passed) < len(workers):
        asked = {each.id: (each, relay.ask(each, passed)) for each in workers if each.id not in passed}
        asked = {name: pair for name, pair in asked.items() if pair[1]}
        remote = [(each, question) for each, question in asked.values() if question.sender.host != each.host]
        assert len({question.sender.name for _, question in remote}) == len(remote)
        assert all((question.secret is None) == bool(rounds) for _, question in asked.values())
        arrivals.update(each.host for each, _ in remote)
        passed |= {name: Passed(each, "hash") for name, (each, _) in asked.items()}
        rounds += 1
    assert set(arrivals.values()) == {1} and len(arrivals) == 16 and rounds <= 6
