"""Chooses between the CPU's and the GPU's recurrence kernels."""

from weakref import WeakKeyDictionary

from batonserve.kernels.interface import Kernels
from batonserve.kernels.recurrence import RecurrenceKernels, StateShape

_SETS: WeakKeyDictionary[Kernels, dict[StateShape, RecurrenceKernels]] = WeakKeyDictionary()


def recurrence_kernels(kernels: Kernels, shape: StateShape) -> RecurrenceKernels:
    """The set that goes with a decoder's. Layers of one shape get the same, and so share its scratch memory."""
    sets = _SETS.setdefault(kernels, {})
    if shape not in sets:
        sets[shape] = _new_set(kernels, shape)
    return sets[shape]


def _new_set(kernels: Kernels, shape: StateShape) -> RecurrenceKernels:
    if kernels.name == "cpu":
        from batonserve.kernels.cpu.recurrence import CpuRecurrence

        return CpuRecurrence(kernels.dimensions, shape)
    from batonserve.kernels.gpu.recurrence import TritonRecurrence

    return TritonRecurrence(kernels.backend, kernels.dimensions, shape)
