"""What a cluster of the first release left in Redis is found under the same names."""

import asyncio
import json

import msgspec
import pytest

from batonserve.router.control.desired_state import DesiredState, ReplicaTargets, agree
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.router.registry.memory_registry import MemoryRegistry

WANTED = {"prefill": 1, "decode": 2, "ingress": 1}
GOAL = {"settings": {}, "declared": {}, "moves": {}, "cause": "", "weights": {}, "adapters": {}}
ORDERS = {"wanted": WANTED, "goal": 2, "decisions": []}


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
