"""What a change of weights does to one reply. Its worker has the serial 0, and the cluster goes on to 1 and 2."""

import pytest
from reports import report

from batonserve.router.dispatch.weights_binding import WeightsBinding

OLD = report("decode-1")


def begun(has_token=True, is_interruptible=True):
    binding = WeightsBinding(is_interruptible)
    binding.attempt_began(OLD)
    if has_token:
        binding.token_came(OLD)
    return binding


@pytest.mark.parametrize(
    ("binding", "mode", "outcome"),
    [
        (begun(), "wait", None),
        (begun(), "keep", "keep"),
        (begun(), "abort", "abort"),
        (begun(has_token=False), "abort", "keep"),
        (begun(is_interruptible=False), "abort", None),
    ],
)
def test_each_mode(binding, mode, outcome):
    assert not binding.interrupt(0, mode)
    assert binding.interrupt(1, mode) == bool(outcome)
    assert (binding.interruption, binding.worker) == (outcome, None if outcome else OLD)


def test_a_token_that_is_read_late_does_not_hold_it_to_weights_that_are_gone():
    binding = begun()
    binding.interrupt(1, "keep")
    binding.token_came(OLD)
    assert binding.interrupt(2, "wait") and (binding.interruption, binding.worker) == ("keep", None)


def test_one_that_was_kept_and_is_waiting_is_ended_only_by_an_abort():
    binding = begun()
    binding.interrupt(1, "keep")
    assert not (binding.interrupt(2, "wait") or binding.interrupt(2, "keep"))
    assert binding.interrupt(2, "abort") and binding.interruption == "abort"
