"""The engine's loop: schedule a step, launch it, and read the step before while the device works."""

import enum
import hashlib
import json
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass

from batonserve.engine.cache.disk.tier import DiskTier
from batonserve.engine.cache.keys import root_key
from batonserve.engine.cache.swap import SwapSpace
from batonserve.engine.inputs.input_manager import InputManager
from batonserve.engine.model_runner import Flight
from batonserve.engine.output_processor import OutputProcessor
from batonserve.engine.pooling.pooler import Pooler
from batonserve.engine.rank import Rank
from batonserve.engine.sampling.grammars import Grammars
from batonserve.engine.sampling.logits_processors import LogitsProcessors
from batonserve.engine.sampling.sampler_state import Sampling
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import GeneratingSequence, PoolingSequence, Sequence
from batonserve.engine.speculation.speculator import Speculator
from batonserve.engine.step import Step
from batonserve.engine.step_builder import Drafts
from batonserve.engine.step_planner import StepPlanner
from batonserve.errors import RequestError
from batonserve.kernels.interface import Kernels
from batonserve.messages import Output, Prefill, Record


def fingerprint_digest(fingerprint: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).hexdigest()[:16]


class Activity(enum.Enum):
    """What a turn of the loop has left the engine doing."""

    STEPPING = enum.auto()
    """It has given the device a step, or read one."""
    PREPARING = enum.auto()
    """The device has no step, but the next turn may find one: a copy has ended, or an image is being encoded."""
    STALLED = enum.auto()
    """Nothing can happen before something comes from outside."""


@dataclass(frozen=True, slots=True)
class StepContext:
    """What a worker adds to a turn of the loop."""

    now: float = 0.0
    await_room: Callable[[], bool] = lambda: False
    planner: StepPlanner | None = None
    """As for `Scheduler.schedule`."""
    on_stored: Callable[[Step, int], None] = lambda step, levels: None
    """Told that a step has written so many of the pool's levels: when it ends, and sooner if `by_layers` asks."""
    on_ended: Callable[[Step], None] = lambda step: None


_ALONE = StepContext()


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        rank: Rank,
        kernels: Kernels,
        fingerprint: dict[str, str],
        grammars: Grammars,
        overlap: bool,
        swap: SwapSpace | None = None,
        speculator: Speculator | None = None,
        input_manager: InputManager | None = None,
        pooler: Pooler | None = None,
        disk: DiskTier | None = None,
    ) -> None:
        """`fingerprint` is the model's: its config, its weights and their types. With a `pooler`, it only pools."""
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.rank = rank
        self.runner = rank.runner
        self.kernels = kernels
        self.fingerprint = fingerprint
        self.grammars = grammars
        self.swap = swap
        self.disk = disk
        self.speculator = speculator
        self.input_manager = input_manager
        self.pooler = pooler
        self.activity = Activity.STALLED
        self.steps = 0
        self._outputs = OutputProcessor(scheduler, rank.routes)
        self._overlap = overlap
        self._flight: Flight | None = None

    def prepare(self, id: str, record: Record) -> GeneratingSequence:
        """Make a record's sequence. Any thread may call this, and with a grammar it should not be the engine's."""
        params = record.params
        if self.pooler:
            raise RequestError("the worker's model gives embeddings or scores, and generates nothing")
        if params.seed is None or params.max_tokens is None:
            raise RequestError("the record lacks seed or max_tokens")
        if objection := self.objection(record.tokens, record.prompt_length + params.max_tokens, record):
            raise RequestError(objection)
        sampling = Sampling.of(record, LogitsProcessors.of(record, self.grammars))
        return GeneratingSequence.of(id, record, sampling)

    def prepare_pooling(self, id: str, record: Record) -> PoolingSequence:
        if not (self.pooler and record.pooling):
            raise RequestError("the worker's model gives no embeddings or scores")
        if objection := self.objection(record.tokens, len(record.tokens) + 1, record):
            raise RequestError(objection)
        return PoolingSequence.of(id, record, self.pooler.accumulator(record.pooling, len(record.tokens)))

    def adopt(self, fingerprint: dict[str, str]) -> None:
        """After the rank has loaded other weights, for which no cached KV is of use."""
        self.fingerprint = fingerprint
        if self.input_manager and self.input_manager.adapters:
            self.input_manager.adapters.forget_base()
        self.forget()

    def forget(self) -> None:
        """Drop whatever is cached in memory. The disk cache is closed, until it is given its new fingerprint."""
        if self.input_manager and self.input_manager.features:
            self.input_manager.features.forget()
        if self.swap:
            self.swap.spoil_saves()
        self.cache.forget(root_key(fingerprint_digest(self.fingerprint)))
        if self.disk:
            self.disk.close()

    def close(self) -> None:
        """Give the disk cache a little time for its last writes, and end the other ranks."""
        if self.disk:
            self.disk.flush()
        self.rank.rank_group.close()

    def objection(self, tokens: list[int], limit: int, asked: Record | Prefill) -> str | None:
        """Why this engine cannot take a sequence, if it cannot."""
        dimensions = self.kernels.dimensions
        most = dimensions.max_length + 1 if self.pooler else dimensions.max_length  # no token follows a pooled prompt
        if not 0 < len(tokens) < limit <= most:
            return f"{len(tokens)} tokens cannot grow to {limit} in a context of {dimensions.max_length}"
        read = [*tokens, asked.next_token] if isinstance(asked, Prefill) else [*tokens, *asked.prediction, *asked.trace]
        if not 0 <= min(read) <= max(read) < dimensions.vocabulary:
            return f"a token id is outside the vocabulary of {dimensions.vocabulary}"
        if asked.adapter and not (self.input_manager and self.input_manager.adapters):
            return "the worker was started without --enable-lora"
        if asked.images and not (self.input_manager and self.input_manager.features):
            return "the worker's model takes no images"
        return None

    def step(self, context: StepContext = _ALONE) -> list[Output]:
        """One turn of the loop. Gives the tokens of the steps that have ended."""
        steps_before = self.steps
        self._advance_tiers()
        outputs, drafts = self._draft(context)
        step = self.scheduler.schedule(drafts, context.now, context.await_room, context.planner)
        if step and self.speculator:
            self.speculator.force_acceptance(step)
        restored = self._advance_tiers()
        launched = self._launch(step, context) if step else None
        inputs_ready = self.input_manager.advance() if self.input_manager else False

        outputs += self._land(context)
        collected = self.speculator.collect(step) if self.speculator else False
        if launched:
            self.runner.process_logits(launched)  # masks are computed while the device runs the step's layers
            if self.speculator:
                self.speculator.follow(launched)
            self._flight = launched
            if launched.step.guesses or not self._overlap:
                outputs += self._land(context)
        if self.disk:
            self.disk.save()

        if launched or self.steps > steps_before:
            self.activity = Activity.STEPPING
        else:
            self.activity = Activity.PREPARING if restored or inputs_ready or collected else Activity.STALLED
        return outputs

    def take_failures(self) -> dict[Sequence, str]:
        """The sequences whose adapter or images cannot be had, with the cause. Their owners must end them."""
        return self.input_manager.take_failures() if self.input_manager else {}

    def run(self, sequences: Collection[Sequence]) -> Generator[Output, None, None]:
        """Step until nothing is left. Closing the iterator early ends the sequences."""
        for sequence in sequences:
            self.scheduler.add(sequence)
        try:
            while True:
                yield from self.step()
                for cause in self.take_failures().values():
                    raise RequestError(f"The request could not be served: {cause}.")
                if self.activity is Activity.STALLED and not self._await_thread():
                    return
        finally:
            for sequence in sequences:
                self.scheduler.remove(sequence)

    def _draft(self, context: StepContext) -> tuple[list[Output], Drafts]:
        """Drafts go on from the last token, so the step in flight is read first. Gives its outputs too."""
        if not self.speculator:
            return [], {}
        wanted = self.speculator.draft_lengths(rested=self.activity is Activity.STALLED)
        if not wanted:
            return [], {}
        outputs = self._land(context)
        return outputs, self.speculator.draft(wanted)

    def _launch(self, step: Step, context: StepContext) -> Flight:
        if self.input_manager:
            self.input_manager.write_row_metadata(step)
        return self.runner.launch(step, None if self._overlap else context.on_stored)

    def _land(self, context: StepContext) -> list[Output]:
        """Wait for the step in flight, if there is one, and take it in."""
        flight = self._flight
        if flight is None:
            return []
        self._flight = None
        for levels, event in flight.progress:
            event.synchronize()
            context.on_stored(flight.step, levels)
        results = flight.wait()
        context.on_ended(flight.step)
        self.steps += 1
        outputs = self._outputs.take(flight, results)
        context.on_stored(flight.step, self.cache.layout.depth)
        if self.speculator:
            self.speculator.landed(flight.step, outputs.drawn)
        return self.pooler.take(flight.hidden_states) if self.pooler else outputs.delivered

    def _advance_tiers(self) -> bool:
        """True if a sequence can go on."""
        from_disk = self.disk.advance() if self.disk else False
        return self._advance_swap() or from_disk

    def _advance_swap(self) -> bool:
        if not self.swap:
            return False
        restored = self.swap.take_restored()
        for sequence in restored:
            self.scheduler.restored(sequence)
        self.swap.start_copies(self.scheduler.restoring)
        return bool(restored)

    def _await_thread(self) -> bool:
        """Wait for a copy or a file. False if none is awaited."""
        return any(part.wait() for part in (self.swap, self.disk, self.input_manager) if part)
