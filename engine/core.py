"""The engine's loop: schedule a step, launch it, and read the step before while the device works."""

import hashlib
import json
from collections.abc import Callable, Generator

import numpy as np

from batonserve.engine.blocks import root_key
from batonserve.engine.grammars import Grammars
from batonserve.engine.logprobs import pack, prompt_pieces
from batonserve.engine.rank import Rank
from batonserve.engine.runner import Flight
from batonserve.engine.scheduler import Scheduler, Step
from batonserve.engine.sequence import Sequence, State
from batonserve.engine.speculation.speculator import Speculator
from batonserve.engine.steering import Steering
from batonserve.engine.supplies.supplier import Supplier
from batonserve.engine.swap import Swap
from batonserve.errors import RequestError
from batonserve.kernels import draws
from batonserve.kernels.interface import Kernels
from batonserve.messages import Failure, Opening, Output, Prefill, Record

NOT_FINITE = Failure(
    "The model's logits are not finite (NaN or infinite): its activations overflow, or its weights are damaged. "
    "If it runs in float16, serve it with --dtype bfloat16.",
    "non_finite_logits",
    status=500,
)


def fingerprint_digest(fingerprint: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).hexdigest()[:16]


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        rank: Rank,
        kernels: Kernels,
        fingerprint: dict[str, str],
        grammars: Grammars,
        overlap: bool,
        speculator: Speculator | None = None,
        supplier: Supplier | None = None,
    ) -> None:
        """`fingerprint` is the model's: its config, its weights and their types."""
        self.scheduler = scheduler
        self.rank = rank
        self.runner = rank.runner
        self.kernels = kernels
        self.cache = rank.cache
        self.fingerprint = fingerprint
        self.numerics = ""
        """The fingerprint of its arithmetic, once it has been probed."""
        self.grammars = grammars
        self.speculator = speculator
        self.supplier = supplier
        if supplier:
            scheduler.reach = supplier.reach
        self.failures: dict[Sequence, str] = supplier.failures if supplier else {}
        """Sequences that cannot be supplied, with the cause. Their owners must end them, and take them out of this."""
        self.swap = Swap(scheduler, rank.swap) if scheduler.swapped else None
        self.on_progress: Callable[[Step, int], None] = lambda *_: None
        """Told that a step has stored the KV of so many layers: when it ends, and sooner if `by_layers` asks."""
        self.stalled = True
        """Whether the last call of `step` found nothing to do."""
        self.resting = True
        """Whether it left the device without a step. It may have had other work, such as an image's."""
        self.steps = 0
        self._overlap = overlap
        self._flight: Flight | None = None

    @property
    def kv_fingerprint(self) -> dict[str, str]:
        """What a peer must match to share KV. With other arithmetic, its KV would change this engine's answers."""
        return self.fingerprint | {"numerics": self.numerics}

    def prepare(self, id: str, record: Record) -> Sequence:
        """Make a record's sequence. Any thread may call this, and with a grammar it should not be the engine's."""
        params = record.params
        if params.seed is None or params.max_tokens is None:
            raise RequestError("the record lacks seed or max_tokens")
        if objection := self.objection(record.tokens, record.prompt_length + params.max_tokens, record):
            raise RequestError(objection)
        return Sequence.generating(id, record, Steering.of(record, self.grammars))

    def adopt(self, fingerprint: dict[str, str]) -> None:
        """After the rank has loaded other weights, for which no cached KV is of use."""
        self.fingerprint = fingerprint
        if self.supplier and self.supplier.features:
            self.supplier.features.forget()
        self.scheduler.forget(root_key(fingerprint_digest(fingerprint)))

    def objection(self, tokens: list[int], limit: int, asked: Record | Prefill) -> str | None:
        """Why this engine cannot take a sequence, if it cannot."""
        dimensions = self.kernels.dimensions
        if not 0 < len(tokens) < limit <= dimensions.max_length:
            return f"{len(tokens)} tokens cannot grow to {limit} in a context of {dimensions.max_length}"
        if not 0 <= min(tokens) <= max(tokens) < dimensions.vocabulary:
            return f"a token id is outside the vocabulary of {dimensions.vocabulary}"
        if asked.adapter and not (self.supplier and self.supplier.adapters):
            return "the worker was started without --enable-lora"
        if asked.images and not (self.supplier and self.supplier.features):
            return "the worker's model takes no images"
        return None

    def step(self) -> list[Output]:
        """Drafting needs the last token, so a step that verifies overlaps no other."""
        self._advance_swap()
        outputs, drafts, landed = [], {}, self.steps
        if self.speculator and (wanted := self.speculator.plan(self.stalled)):
            outputs, self._flight = self._land(self._flight) if self._flight else [], None
            drafts = self.speculator.draft(wanted)
        step = self.scheduler.schedule(drafts)
        restored = self._advance_swap()
        if step and self.supplier:
            self.supplier.mark(step)
        flight = self.runner.launch(step, None if self._overlap else self.on_progress) if step else None
        supplied = self.supplier and (self.supplier.advance() or self.failures)
        self.resting = not (flight or self._flight)
        self.stalled = self.resting and not (restored or supplied or self.steps > landed)
        outputs += self._land(self._flight) if self._flight else []
        if flight:
            self.runner.steer(flight)  # masks are computed while the device runs the step's layers
        self._flight = flight if flight and self._overlap and not flight.step.guesses else None
        return outputs + self._land(flight) if flight and not self._flight else outputs

    def run(self, sequences: list[Sequence]) -> Generator[Output, None, None]:
        """Generate until nothing is left. Closing the iterator early ends the sequences."""
        for sequence in sequences:
            self.scheduler.add(sequence)
        try:
            self.stalled = False
            while not self.stalled or any(part and part.wait() for part in (self.swap, self.supplier)):
                yield from self.step()
                for cause in self.failures.values():
                    raise RequestError(f"The request could not be served: {cause}.")
        finally:
            self.failures.clear()
            for sequence in sequences:
                self.scheduler.remove(sequence)

    def _advance_swap(self) -> bool:
        return self.swap.advance() if self.swap else False

    def _land(self, flight: Flight) -> list[Output]:
        for layers, mark in flight.marks:
            mark.synchronize()
            self.on_progress(flight.step, layers)
        step, results = flight.step, flight.wait()
        self.steps += 1
        for (index, position), result in zip(step.scoring, results[len(step.drawing) :], strict=False):
            sequence = step.sequences[index]
            score = Output("", sequence.tokens[position + 1])
            _read_logprobs(score, result, sequence.prompt_logprobs or 0)
            sequence.scores += pack(score)
        not_finite = np.flatnonzero(results[:, draws.NOT_FINITE]).tolist()
        unscorable = self._end_unscorable(step, not_finite)
        routes = self._routes(step)  # before an answer that ends gives up its blocks
        outputs = self.scheduler.complete(step, results[: len(step.drawing), draws.TOKEN].tolist())
        self.on_progress(step, len(self.cache))
        if self.speculator:
            self.speculator.landed(step, outputs)
        for row, output in enumerate(outputs):
            if output:
                sequence = step.sequences[step.drawing[row]]
                if sequence.logprobs is not None:
                    _read_logprobs(output, results[row], sequence.logprobs)
                if row in routes:
                    output.routes = routes[row][-1].tobytes()
                if sequence.opens:
                    prompt_routes = routes[row][:-1].tobytes() if row in routes else b""
                    pieces = prompt_pieces(sequence.scores, prompt_routes, output.position - 1)
                    output.opening = Opening(sequence.reused or 0, pieces)
                    sequence.opens = False
                    sequence.scores.clear()
        if flight.steered_results:
            logprobs = flight.steered_results.array.view(np.float32)[:, draws.LOGPROB].tolist()
            for (row, sequence), logprob in zip(flight.steered, logprobs, strict=True):
                if (output := outputs[row]) and (mirostat := sequence.mirostat):
                    output.mu = mirostat.learn(logprob)
        failures = {
            row: Failure(f"The grammar failed during the answer: {error}.", "invalid_grammar")
            for row, error in flight.failures.items()
        }
        failures |= {row: NOT_FINITE for row in not_finite if row < len(step.drawing)}
        for row in sorted(failures):
            if output := outputs[row]:
                output.finish = "stop"
                output.error = failures[row]
                self.scheduler.remove(step.sequences[step.drawing[row]])
                while (row := row + 1) in step.guesses:
                    outputs[row] = None
        return unscorable + [output for output in outputs if output]

    def _end_unscorable(self, step: Step, not_finite: list[int]) -> list[Output]:
        """End the sequences whose prompts these rows of the results score, though they may have drawn no token yet."""
        errors = []
        for row in not_finite:
            if 0 <= row - len(step.drawing) < len(step.scoring):
                index, _ = step.scoring[row - len(step.drawing)]
                sequence = step.sequences[index]
                if sequence.state is not State.DONE:
                    self.scheduler.remove(sequence)
                    errors.append(Output(sequence.id, 0, "stop", error=NOT_FINITE, position=len(sequence.tokens)))
        return errors

    def _routes(self, step: Step) -> dict[int, np.ndarray]:
        """By the rows that drew: the experts of the token before, or of the whole prompt."""
        if not (reader := self.rank.routes):
            return {}
        size, places = self.scheduler.block_size, {}
        for row, index in enumerate(step.drawing):
            if (sequence := step.sequences[index]).routed:
                end = step.starts[index] + step.counts[index]
                block, offset = np.divmod(np.arange(0 if sequence.opens else end - 1, end), size)
                places[row] = np.array(sequence.blocks)[block], offset
        if not places:
            return {}
        found = reader.read(*map(np.concatenate, zip(*places.values(), strict=True)))
        ends = np.cumsum([len(offsets) for _, offsets in places.values()])
        return dict(zip(places, np.split(found, ends[:-1]), strict=True))


def _read_logprobs(output: Output, result: np.ndarray, count: int) -> None:
    words, reals = result.tolist(), result.view(np.float32).tolist()
    output.logprob, output.rank = reals[draws.LOGPROB], words[draws.RANK]
    output.top = list(zip(words[draws.TOP_TOKENS :][:count], reals[draws.TOP_LOGPROBS :], strict=False))
