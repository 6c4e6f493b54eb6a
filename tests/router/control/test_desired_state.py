"""What a cluster of the first release left in Redis is found under the same names."""

import asyncio
import json

import msgspec
import pytest

from batonserve.router.control.desired_state import DesiredState, ReplicaTargets, agree
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.scaling import Scaling

WANTED = {"prefill": 1, "decode": 2, "ingress": 1}
GOAL = {"version": 2, "settings": {}, "declared": {}, "moves": {}, "cause": "", "weights": {}, "adapters": {}}
ORDERS = {"wanted": WANTED, "goal": 2, "decisions": [], "history": {"pools": {}, "starts": []}}


@pytest.mark.parametrize(
    ("document", "name", "fields"),
    [
        (DesiredState(revision=3, settings={}, declared={}), "goal", GOAL),
        (ReplicaTargets(revision=3, wanted=WANTED, desired_revision=2), "orders", ORDERS),
    ],
)
def test_documents_keep_their_stored_names_and_fields(document, name, fields):
    registry = MemoryRegistry(600)
    assert asyncio.run(agree(registry, document)) == document
    assert json.loads(asyncio.run(registry.read(name))) == {"version": 1, "revision": 3, **fields}


def test_an_ingress_report_keeps_its_stored_field():
    assert msgspec.convert({"id": "a", "goal": 2}, IngressReport).desired_revision == 2


FIRST_DEFAULTS = {
    **{f"{name}.{key}": 1 for name in WANTED for key in ("min_replicas", "max_replicas")},
    **{f"{name}.upscale_delay_s": 2.0 for name in WANTED},
    **{f"{name}.downscale_delay_s": 60.0 for name in WANTED},
    "prefill.first_token_ms": 500.0,
    "decode.inter_token_ms": 50.0,
    "decode.kv_pressure": 0.85,
    "ingress.streams": 512,
    "gpu_budget": None,
    "reserve": 0.0,
    "reserve_s": 3600.0,
    "defer_s": 0.0,
}


def reopened(ours, stored):
    registry = MemoryRegistry(600)
    asyncio.run(registry.agree(ours.STORED_AS, 3, json.dumps({"version": 1, "revision": 3} | stored).encode()))
    return asyncio.run(agree(registry, ours))


@pytest.mark.parametrize(
    ("flags", "edits", "also"),
    [
        ({}, {}, {}),
        ({}, {"defer_s": 300, "decode.downscale_delay_s": 30, "decode.max_replicas": 4}, {}),
        ({"defer_s": 300}, {"defer_s": 0}, {}),
        ({"defer_s": 0, "prefill.downscale_delay_s": 60, "reserve": 0}, {}, {}),
        ({}, {"reserve": 0.5}, {"reserve_s": 3600}),
    ],
)
def test_live_settings_of_version_1_keep_what_was_chosen_and_take_the_new_defaults(flags, edits, also):
    stored = {"declared": FIRST_DEFAULTS | flags, "settings": FIRST_DEFAULTS | flags | edits}
    desired = reopened(DesiredState(settings={}, declared={}), stored).redeclared(Scaling().edited(flags))
    assert desired.version == 2 and desired.settings == Scaling().edited(flags | edits | also).flat()


def test_orders_without_a_history_open():
    targets = reopened(ReplicaTargets(wanted={}), {"wanted": WANTED, "goal": 2, "decisions": []})
    assert targets == ReplicaTargets(revision=3, wanted=WANTED, desired_revision=2)
