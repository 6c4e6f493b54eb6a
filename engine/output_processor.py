"""Turns a step's results into its sequences' outputs: tokens, with the logprobs and experts that were asked for."""

from typing import NamedTuple

import numpy as np

from batonserve.engine.model_runner import Flight
from batonserve.engine.sampling.logprobs import pack, prompt_pieces
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import GeneratingSequence, State
from batonserve.engine.step import Step
from batonserve.kernels import draws
from batonserve.kernels.tensor import Tensor
from batonserve.messages import MISPREDICTED, Failure, Output, PromptReport
from batonserve.models.routes import RouteReader

NOT_FINITE = Failure(
    "The model's logits are not finite (NaN or infinite): its activations overflow, or its weights are damaged. "
    "If it runs in float16, serve it with --dtype bfloat16.",
    "non_finite_logits",
    status=500,
)


class StepOutputs(NamedTuple):
    drawn: list[Output | None]
    """For each row that drew. None if its token does not count."""
    delivered: list[Output]


class OutputProcessor:
    def __init__(self, scheduler: Scheduler, routes: RouteReader | None) -> None:
        self._scheduler = scheduler
        self._routes = routes

    def take(self, flight: Flight, results: np.ndarray) -> StepOutputs:
        """`results` has a row for each draw, and then one for each score and each check."""
        step = flight.step
        of_draws = results[: len(step.drawing)]
        in_mode = flight.mode_scores.by_place() if flight.mode_scores else {}
        unscorable = self._take_scores(step, results, in_mode)
        routes = self._read_routes(step)  # before an answer that ends gives up its blocks
        checked = self._take_checks(flight, results, routes) if step.checking else {}
        outputs = self._scheduler.complete(step, of_draws[:, draws.TOKEN].tolist())
        for place, output in enumerate(outputs):
            if output:
                _add_reports(output, step.drawing[place].sequence, of_draws[place], routes.get(place))
        if in_mode:
            _report_in_mode(in_mode, dict(enumerate(outputs)) | checked)
        if flight.processed_results:
            _learn_mirostat(flight, flight.processed_results, dict(enumerate(outputs)) | checked)
        self._end_failed(flight, of_draws, outputs)
        return StepOutputs(outputs, [*unscorable, *checked.values(), *filter(None, outputs)])

    def _take_checks(self, flight: Flight, results: np.ndarray, routes: dict[int, np.ndarray]) -> dict[int, Output]:
        """By their places. A sequence ends at its first wrong token, since its KV and its state have gone beyond."""
        outputs = {}
        for place, (sequence, _, position) in enumerate(flight.step.checking, flight.step.first_check):
            if sequence.state is State.DONE:
                continue
            result = results[place]
            output = outputs[place] = Output(sequence.id, sequence.tokens[position + 1], position=position + 1)
            if result[draws.TOKEN] != output.token or result[draws.NOT_FINITE] or place in flight.grammar_errors:
                output.finish = "stop"
                output.error = MISPREDICTED
                if sequence.sampling.trace:  # no attempt without it follows, to find the cause
                    output.error = NOT_FINITE if result[draws.NOT_FINITE] else _grammar_failure(flight, place)
                self._scheduler.remove(sequence)
            else:
                _add_reports(output, sequence, result, routes.get(place))
        return outputs

    def _take_scores(self, step: Step, results: np.ndarray, in_mode: dict[int, np.ndarray]) -> list[Output]:
        """Gives an error for each sequence whose prompt cannot be scored, which may have drawn no token yet."""
        errors = []
        for place, (sequence, _, position) in enumerate(step.scoring, len(step.drawing)):
            if sequence.state is State.DONE:
                continue
            result = results[place]
            if result[draws.NOT_FINITE]:
                self._scheduler.remove(sequence)
                errors.append(Output(sequence.id, 0, "stop", error=NOT_FINITE, position=sequence.prompt_length))
                continue
            score = Output("", sequence.tokens[position + 1])
            _read_logprobs(score, in_mode.get(place, result), sequence.scores.alternatives)
            sequence.scores.packed += pack(score)
        return errors

    def _read_routes(self, step: Step) -> dict[int, np.ndarray]:
        """By the rows that drew: the experts of that row's token, or of the whole prompt."""
        if not self._routes:
            return {}
        wanted = {}
        for place, (sequence, _, position) in (*enumerate(step.drawing), *enumerate(step.checking, step.first_check)):
            if sequence.sampling.routed_experts and sequence.state is not State.DONE:
                first = 0 if position + 1 == sequence.prompt_length else position
                tables = [table.blocks for table in sequence.allocation.tables]
                wanted[place] = tables, range(first, position + 1)
        return dict(zip(wanted, self._routes.read(list(wanted.values())), strict=True))

    def _end_failed(self, flight: Flight, results: np.ndarray, outputs: list[Output | None]) -> None:
        failures = {place: _grammar_failure(flight, place) for place in flight.grammar_errors if place < len(outputs)}
        failures |= dict.fromkeys(np.flatnonzero(results[:, draws.NOT_FINITE]).tolist(), NOT_FINITE)
        for place in sorted(failures):
            output = outputs[place]
            if not output:
                continue
            output.finish = "stop"
            output.error = failures[place]
            self._scheduler.remove(flight.step.drawing[place].sequence)
            later = place + 1
            while later in flight.step.guesses:
                outputs[later] = None
                later += 1


def _grammar_failure(flight: Flight, place: int) -> Failure:
    return Failure(f"The grammar failed during the answer: {flight.grammar_errors[place]}.", "invalid_grammar")


def _add_reports(output: Output, sequence: GeneratingSequence, result: np.ndarray, routes: np.ndarray | None) -> None:
    if sequence.sampling.logprobs is not None:
        _read_logprobs(output, result, sequence.sampling.logprobs)
    if routes is not None:
        output.routes = routes[-1].tobytes()
    if output.position == sequence.prompt_length:
        prompt_routes = b"" if routes is None else routes[:-1].tobytes()
        pieces = prompt_pieces(sequence.scores.packed, prompt_routes, sequence.prompt_length - 1)
        output.prompt_report = PromptReport(sequence.stats.cached_tokens or 0, pieces)
        sequence.scores.packed.clear()


def _report_in_mode(scores: dict[int, np.ndarray], outputs: dict[int, Output | None]) -> None:
    for place, row in scores.items():
        output = outputs.get(place)
        if output and output.top is not None:
            output.raw_logprob = output.logprob
            _read_logprobs(output, row, len(output.top))


def _learn_mirostat(flight: Flight, results: Tensor, outputs: dict[int, Output | None]) -> None:
    logprobs = results.array.view(np.float32)[:, draws.LOGPROB].tolist()
    for (place, sequence), logprob in zip(flight.processed, logprobs, strict=True):
        output = outputs.get(place)
        if output and sequence.sampling.mirostat:
            output.mu = sequence.sampling.mirostat.learn(logprob)


def _read_logprobs(output: Output, result: np.ndarray, count: int) -> None:
    words = result.tolist()
    reals = result.view(np.float32).tolist()
    output.logprob = reals[draws.LOGPROB]
    output.rank = words[draws.RANK]
    output.top = list(zip(words[draws.TOP_TOKENS :][:count], reals[draws.TOP_LOGPROBS :], strict=False))
