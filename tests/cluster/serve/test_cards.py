"""Which worker and rank gets which card."""

import itertools
import json
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from served import ENVIRONMENT

from batonserve import BatonError
from batonserve.cluster.distributed import rendezvous
from batonserve.cluster.serve.cards import assign_cards, choose_slot, fit_to_cards
from batonserve.cluster.serve.replica_spec import local_replica_spec
from batonserve.engine.config import make_engine_config
from batonserve.router.control.role_assignment import size_deployments
from batonserve.settings import make_settings

TP = "tensor_parallel_size"
PREFILL_TP = "prefill_tensor_parallel_size"


@pytest.fixture(autouse=True)
def all_cards_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def replica_spec_for(cards, **given):
    settings = make_settings(model="qwen3-8b", load_format="dummy", **given)
    return local_replica_spec(make_engine_config(fit_to_cards(settings, cards), cards), None)


def spelled(slots):
    """A word for each worker, and in it a digit for each rank."""
    return " ".join("".join(share.card for share in slot) for slot in slots)


@pytest.mark.parametrize(
    ("cards", "given", "prefill", "decode", "room", "shared"),
    [
        (0, {}, 1, 1, None, ""),
        (1, {}, 0, 1, 1, ""),
        (2, {}, 1, 1, 2, ""),
        (8, {}, 1, 1, 8, ""),
        (2, {TP: 2}, 0, 1, 1, ""),
        (3, {TP: 2}, 0, 1, 1, ""),
        (8, {TP: 8}, 0, 1, 1, ""),
        (8, {TP: 4}, 1, 1, 2, ""),
        (6, {TP: 4, PREFILL_TP: 2}, 1, 1, 2, ""),
        (4, {"decode": 4}, 0, 4, 4, ""),
        (4, {"scaling": {"decode.max_replicas": 4}}, 0, 1, 4, ""),
        (4, {"scaling": {"decode.max_replicas": 9, "gpu_budget": 4}}, 1, 1, 4, ""),
        (1, {"scaling": {"prefill.first_token_ms": 100, "prefill.max_replicas": None}}, 0, 1, 1, ""),
        (1, {"prefill": 1}, 1, 1, 2, "0 0"),
        (1, {"decode": 2}, 0, 2, 2, "0 0"),
        (1, {"scaling": {"Prefill": {"max-replicas": 2}}}, 1, 1, 3, "0 0 0"),
        (1, {TP: 2}, 0, 1, 1, "00"),
        (2, {TP: 2, "prefill": 1}, 1, 1, 2, "01 01"),
        (3, {TP: 2, "decode": 3}, 0, 3, 3, "01 20 12"),
        (4, {TP: 4, PREFILL_TP: 1, "prefill": 4}, 4, 1, 5, "0 1 2 3 0123"),
        (8, {"prefill": 3, "decode": 6}, 3, 6, 9, "0 1 2 3 4 5 6 7 0"),
        (2, {"prefill": 1, "scaling": {"decode.max_replicas": 9, "gpu_budget": 5}}, 1, 1, 5, "0 1 0 1 0"),
    ],
)
def test_workers_share_a_card_only_when_asked_to(cards, given, prefill, decode, room, shared):
    replica_spec = replica_spec_for(cards, **given)
    assert replica_spec.settings.replicas == {"prefill": prefill, "decode": decode, "ingress": 1}
    assert (replica_spec.capacity.workers, spelled(replica_spec.slots)) == (room, shared)
    assert replica_spec.resources == ({"num_gpus": 1} if cards and not shared else {})


def test_only_the_workers_that_share_a_card_halve_their_memory():
    assert [share.fraction for (share,) in replica_spec_for(8, decode=9).slots] == [0.5, *[1] * 7, 0.5]


def test_cards_keep_the_operators_names(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert spelled(replica_spec_for(2, decode=3).slots) == "5 3 5"


def test_bounds_cannot_be_raised_past_the_cards():
    replica_spec = replica_spec_for(1)
    with pytest.raises(BatonError, match="at most 1 workers"):
        replica_spec.capacity.check(replica_spec.settings.live({"prefill.max_replicas": 1}))


def test_a_worker_starts_in_the_deployment_whose_size_has_room():
    room = replica_spec_for(6, **{TP: 4, PREFILL_TP: 2}).capacity.homes
    replicas = {"prefill": 0, "decode": 1, "ingress": 1}
    assert size_deployments(replicas, [], replicas | {"decode": 2}, {}, room) == replicas | {"prefill": 1}


@pytest.mark.parametrize("seed", range(10))
def test_any_assignment_is_even_and_fills_each_card_exactly(seed):
    pick = random.Random(seed)
    for cards in range(1, 10):
        sizes = pick.choices([1, 2, 4, 8], k=pick.randint(1, 12))
        slots = assign_cards(sizes, "012345678"[:cards])
        shares = list(itertools.chain(*slots))
        load = Counter(share.card for share in shares)
        assert [len(slot) for slot in slots] == sizes
        assert len(load) == min(cards, sum(sizes)) and max(load.values()) - min(load.values()) <= 1
        assert all(share.fraction == 1 / load[share.card] for share in shares)
        assert all(len({share.card for share in slot}) == min(len(slot), cards) for slot in slots)


@pytest.mark.parametrize("seed", range(10))
def test_after_any_deaths_a_new_worker_takes_an_idle_card_if_there_is_one(seed):
    pick = random.Random(seed)
    cards = pick.choice([2, 4, 8])
    slots = assign_cards([1] * pick.randint(cards + 1, 3 * cards), "01234567"[:cards])
    taken = set()
    for _ in range(200):
        if taken and pick.random() < 0.45:
            taken.remove(pick.choice(sorted(taken)))
        elif len(taken) == len(slots):
            assert choose_slot(slots, taken, 1) is None
        else:
            busy = {slots[index][0].card for index in taken}
            chosen = choose_slot(slots, taken, 1)
            assert chosen not in taken and (len(busy) == cards or slots[chosen][0].card not in busy)
            taken.add(chosen)


def test_a_worker_takes_only_a_slot_of_its_size():
    slots = assign_cards([1, 2], "01")
    assert [choose_slot(slots, taken, 2) for taken in ([], [1])] == [1, None]


@pytest.mark.slow
def test_on_real_ray_with_declared_gpus(tmp_path):
    command = [sys.executable, Path(__file__).with_name("declared_gpus.py"), tmp_path / "seen.json"]
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "CUDA_VISIBLE_DEVICES"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert run.returncode == 0, run.stdout + run.stderr
    seen = json.loads((tmp_path / "seen.json").read_text())

    def cards(case):
        return sorted(sorted(f"{rank['card']}:{rank['fraction']:g}" for rank in worker) for worker in seen[case])

    assert cards("the default on 1") == [["0:1"]]
    assert cards("a split on 1") == [["0:0.5"]] * 2
    assert cards("the default on 2") == [["0:1"], ["1:1"]]
    assert cards("two workers of 2 ranks on 2") == [["0:0.5", "1:0.5"]] * 2
    assert cards("4 ranks on 4") == [["0:1", "1:1", "2:1", "3:1"]]
    nine = [["0:0.5"], *([f"{card}:{1 if card else 0.5}"] for card in range(8))]
    assert cards("nine workers on 8") == cards("two of the nine replaced") == nine
    (worker,) = seen["4 ranks on two nodes"]
    assert len({(rank["node"], rank["card"]) for rank in worker}) == 4
    assert cards("4 ranks on two nodes") == [["0:1", "0:1", "1:1", "1:1"]]


@pytest.mark.parametrize(("second_card", "warned"), [("card A", True), ("card B", False)])
def test_falling_from_nccl_to_gloo_is_never_silent(monkeypatch, caplog, second_card, warned):
    engine_config = make_engine_config(make_settings(model="qwen3-8b", load_format="dummy", tensor_parallel_size=2), 2)
    monkeypatch.setattr(rendezvous, "_card", lambda card: card)
    monkeypatch.setattr(rendezvous, "_join", lambda *given: given[-2].staged)
    with ThreadPoolExecutor(1) as pool:

        def spawn(invitation):
            pool.submit(rendezvous.attend, engine_config.for_rank("decode", 1), second_card, "127.0.0.1", invitation)
            return lambda: None

        assert rendezvous.gather(engine_config.for_rank("decode", 0), "card A", "127.0.0.1", spawn) == warned
    assert ("They exchange by Gloo" in caplog.text) == warned
