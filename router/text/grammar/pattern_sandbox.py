"""Answers questions about a schema's patterns, in a process that may die.

Python's `re` may backtrack for ever, and llguidance's own limits do not hold for every pattern. Both keep the GIL.
The helper needs no model, and starts with the first schema that has a pattern.
"""

import contextlib
import socket
import time
from multiprocessing.connection import Connection

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from batonserve.engine.sampling.grammars import UNSATISFIABLE, matcher_error
from batonserve.errors import RequestError
from batonserve.router.text.grammar.fork_server import WALL_SECONDS, ForkServer, serve

CPU_SECONDS = 2.0
TOO_SLOW = f"the request's patterns take more than {CPU_SECONDS:g} s to check"
# A fraction of a worker's limits, since a real vocabulary takes more work than single bytes.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=200_000, step_lexer_fuel=400_000, precompute_large_lexemes=False, verbose_errors=False
)
_BYTES = LLTokenizer("byte")
_SERVER = ForkServer(__name__)

Verdict = bool | str
"""Yes, no, or why there is no answer."""


class PatternSandbox:
    """One fork, from the first question until `close`. Each `grammar` is a small one of Baton's own writing."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        """That the fork has used."""
        self._connection: Connection | None = None

    def is_empty(self, grammar: str) -> Verdict:
        return self._ask(grammar, None)

    def accepts(self, grammar: str, text: str) -> Verdict:
        return self._ask(grammar, text.encode(errors="replace"))

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _ask(self, grammar: str, text: bytes | None) -> Verdict:
        try:
            self._connection = self._connection or Connection(_SERVER.connect().detach())
            self._connection.send_bytes(msgspec.msgpack.encode((grammar, text)))
            if not self._connection.poll(WALL_SECONDS):
                raise TimeoutError("no answer came")
            verdict, self.cpu_seconds = msgspec.msgpack.decode(self._connection.recv_bytes())
        except (EOFError, BrokenPipeError, ConnectionResetError):
            self.cpu_seconds = CPU_SECONDS
            return TOO_SLOW
        except OSError as error:
            raise RequestError(f"The schema's patterns could not be checked: {error}.", status=503) from None
        return verdict


class GrammarProbe:
    """A grammar, followed byte by byte. Raises a RequestError with what llguidance has against it."""

    def __init__(self, grammar: str) -> None:
        # Otherwise llguidance would work out all the text that must come next, however long.
        self._matcher = LLMatcher(_BYTES, f'%llguidance {{"no_forcing": true}}\n{grammar}', log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()
        error = matcher_error(self._matcher)
        self.is_empty = error is not None and UNSATISFIABLE in error
        if error and not self.is_empty:
            raise RequestError(error)

    def accepts(self, text: bytes) -> bool:
        if self.is_empty:
            return False
        tokens = [*text, _BYTES.eos_token]
        accepted = self._matcher.validate_tokens(tokens)
        self._matcher.compute_bitmask()  # which reports a limit that was reached
        if error := matcher_error(self._matcher):
            raise RequestError(error)
        return accepted == len(tokens)


def _answer(client: socket.socket) -> None:
    connection = Connection(client.detach())
    probes: dict[str, GrammarProbe] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            grammar, text = msgspec.msgpack.decode(connection.recv_bytes(), type=tuple[str, bytes | None])
            verdict: Verdict
            try:
                if grammar not in probes:
                    probes[grammar] = GrammarProbe(grammar)
                verdict = probes[grammar].is_empty if text is None else probes[grammar].accepts(text)
            except RequestError as error:
                verdict = str(error)
            connection.send_bytes(msgspec.msgpack.encode((verdict, time.process_time())))


if __name__ == "__main__":
    serve(_answer, CPU_SECONDS)
