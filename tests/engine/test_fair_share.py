"""Who gets a busy worker's steps, seats and blocks."""

from collections import Counter

import pytest
from sequences import generating, kv_only, planner_of, scheduler_of
from tiny import alone, engine_for, prompt, record
from wire import Wire

from batonserve.engine.sequence import State
from batonserve.messages import Objectives, Owner
from batonserve.sampling_params import LAST_PRIORITY
from batonserve.step_costs import StepCosts

COSTS = StepCosts((1, 512), (0.005, 0.05), 0, 0)


class Busy:
    def __init__(self, seats=256, blocks=20_000, costs=COSTS):
        self.scheduler = scheduler_of(blocks, 16, 512, seats)
        self.planner, self.costs = planner_of(costs, 0.05), costs
        self.now, self.tokens = 0.0, Counter()

    def add(self, owner, count=1, length=1000, answer=1, **fields):
        added = []
        for _ in range(count):
            tokens = [1] * length
            sequence = generating("", tokens, length + answer, **fields) if answer else kv_only("", tokens)
            sequence.owner = owner
            sequence.aim_for(Objectives(0.5, 0.5, 0.05, 5.0), self.now)
            self.scheduler.add(sequence)
            added.append(sequence)
        return added

    def run(self, steps):
        for _ in range(steps):
            step = self.scheduler.schedule(now=self.now, planner=self.planner)
            if step:
                self.now += self.costs.of(step.work())
                self.scheduler.complete(step, [1] * len(step.drawing))
                for sequence, count in zip(step.sequences, step.counts, strict=True):
                    self.tokens[sequence.owner.key] += count

    def steps_to_first_token(self, owner, length=20, **fields):
        (light,) = self.add(owner, length=length, answer=50, **fields)
        for steps in range(1, 200):
            self.run(1)
            if light.is_under_way:
                return steps
        return None


HEAVY = Owner("a", 1, "heavy")
LOADS = {
    "prompts": ({}, 1),
    "seats": ({"seats": 16}, 5000),
    "blocks": ({"blocks": 700}, 5000),
    "the gap": ({"costs": StepCosts((1, 512), (0.005, 0.03), 3e-6, 0)}, 5000),
    "KV that nobody reads": ({"blocks": 700}, 0),
}


@pytest.mark.parametrize("light", [Owner("a"), Owner("b")], ids=["its own key", "another key"])
@pytest.mark.parametrize("load", LOADS)
def test_a_light_request_starts_within_a_few_steps_of_one_with_256_long_prompts(load, light):
    sizes, answer = LOADS[load]
    busy = Busy(**sizes)
    heavy = busy.add(HEAVY, 256, answer=answer)
    for steps in (1, 60, 200):  # before its deadlines, after them, and once it has given way for as long as it may
        busy.run(steps)
        most = (
            3 * 0.5 / 0.05 if load == "the gap" else 8
        )  # there it gets a few tokens of each step, which keeps the gap
        assert busy.steps_to_first_token(light, length=200) <= most
    assert any(sequence.state is State.WAITING for sequence in heavy)


def test_a_flood_of_single_requests_holds_up_no_other_key_whatever_its_priority():
    busy = Busy(seats=16)
    busy.add(Owner("a"), 300, answer=5000, priority=-10)
    busy.run(200)
    assert busy.steps_to_first_token(Owner("b")) in range(1, 5)
    assert busy.steps_to_first_token(Owner("a")) is None


@pytest.mark.parametrize("is_alone", [True, False])
def test_an_urgent_prompt_holds_up_only_its_own_keys_streams(is_alone):
    busy = Busy(costs=StepCosts((1, 512), (0.005, 0.2), 0, 0))
    busy.add(Owner("a"), length=10, answer=500)
    busy.run(2)
    busy.add(Owner("b", is_alone=is_alone), length=5000, priority=-1)
    before = busy.now
    busy.run(1)
    assert (busy.now - before > 0.05) == is_alone


def test_work_in_the_background_takes_only_what_is_left_and_gives_up_its_seat():
    busy = Busy(seats=2)
    (audit,) = busy.add(Owner("audit", 0), length=5000, priority=LAST_PRIORITY)
    busy.add(Owner("a"), length=1024, answer=500)
    busy.run(2)
    assert busy.tokens == {"a": 1024}
    busy.run(2)
    assert audit.state is State.RUNNING and busy.steps_to_first_token(Owner("a")) in range(1, 4)
    assert audit.state is State.WAITING


@pytest.mark.parametrize("answer", [1, 100])
def test_backlogged_keys_get_tokens_by_their_weights(answer):
    busy = Busy(seats=32)
    busy.add(Owner("a", 1), 300, length=700, answer=answer)
    busy.run(50)
    busy.add(Owner("b", 3), 900, length=300, answer=answer)
    busy.tokens.clear()
    busy.run(400)
    assert busy.tokens["b"] / busy.tokens["a"] == pytest.approx(3, rel=0.1)


def test_a_large_request_goes_on_beside_a_backlog_of_small_ones():
    busy = Busy()
    heavy = busy.add(HEAVY, 8)
    for _ in range(150):
        busy.add(Owner("a"), length=600)
        busy.run(1)
    assert all(sequence.state is State.DONE for sequence in heavy)


def test_nobody_is_preempted_for_an_equal_or_for_a_lower_priority():
    busy = Busy(seats=8)
    busy.add(Owner("a"), 4, length=10, answer=500)
    busy.add(Owner("b", 1, "urgent"), 4, length=10, answer=500, priority=-1)
    busy.run(5)
    assert busy.steps_to_first_token(Owner("a")) is None and busy.steps_to_first_token(Owner("b")) is None
    assert not busy.scheduler.preemptions


@pytest.mark.parametrize("source", [None, "prefill"], ids=["undivided", "split"])
def test_an_answer_that_gives_up_its_seat_has_the_same_bits(checkpoints, source):
    records = [record(prompt(40, seed), 24, seed) for seed in range(8)]
    expected = alone(engine_for(checkpoints.get()), records)
    wire = Wire(checkpoints.get(), max_num_seqs=4)
    for index, each in enumerate(records):
        each.owner = HEAVY if index < 7 else Owner("b")
        if index == 7:
            wire.until(lambda: len(wire.answers) == 4)
        wire.send(str(index), each, prefill=source)
    wire.until(lambda: "7" in wire.answers)
    assert wire.decode.report().preemptions == 1 and max(map(len, wire.answers.values())) < 24
    wire.settle()
    assert [wire.answers[str(index)] for index in range(8)] == expected and wire.clean()
