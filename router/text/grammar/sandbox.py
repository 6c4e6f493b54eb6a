"""Tries each new grammar in a process that may die, before any worker sees it.

llguidance overflows its stack on long chains of rules, and some grammars take it seconds. A helper process holds the
vocabulary, and forks once for each grammar. The fork has less stack than a worker's threads, and little time
and memory.
"""

import contextlib
import functools
import socket
import sys
import threading
import weakref

import msgspec
import numpy as np
from llguidance import grammar_from

from batonserve.engine.sampling.grammars import UNSATISFIABLE, Grammars, matcher_error
from batonserve.errors import RequestError
from batonserve.models.loading.source import ModelSource, reopen_model
from batonserve.router.call import current_call
from batonserve.router.text.grammar.fork_server import WALL_SECONDS, ForkServer, serve

CPU_SECONDS = 0.75
_TRIAL_TOKENS = 48


class GrammarSandbox:
    def __init__(self, source: ModelSource) -> None:
        """The helper ends when this object or its process does."""
        self._server = ForkServer(__name__, source.as_argument())
        self._verdict = functools.lru_cache(128)(self._ask)
        self._turns: weakref.WeakValueDictionary[object, threading.Semaphore] = weakref.WeakValueDictionary()

    def check(self, text: str, foreign: bool, field: str) -> str:
        """Gives the grammar as llguidance takes it. Blocks, and is safe from any thread."""
        tenant = current_call().tenant.secret  # or a quick answer would tell that another API key has sent it
        try:
            with self._turns.setdefault((tenant, text), threading.Semaphore()):  # a burst has its grammar tried once
                sound, result = self._verdict(text, foreign, tenant)
        except OSError as error:
            raise RequestError(f"The grammar could not be checked: {error}.", field, 503) from None
        if not sound:
            raise RequestError(f"{field} cannot be enforced: {result}.", field, code="invalid_grammar")
        return result

    def _ask(self, text: str, foreign: bool, _tenant: bytes) -> tuple[bool, str]:
        with self._server.connect() as ours:
            ours.settimeout(WALL_SECONDS)
            ours.sendall(msgspec.msgpack.encode((text, foreign)))
            ours.shutdown(socket.SHUT_WR)
            answer = _read_all(ours)
        if not answer:
            return False, f"it is nested too deeply, or takes more than {CPU_SECONDS} s to compile and try"
        return msgspec.msgpack.decode(answer, type=tuple[bool, str])

    def start(self) -> None:
        """Start the helper, unless it runs. It takes a second or two to load the vocabulary."""
        self._server.start()


def _serve(grammars: Grammars) -> None:
    with contextlib.suppress(RequestError):  # each fork then reports it
        grammars.load()
    serve(functools.partial(_answer, grammars), CPU_SECONDS)


def _answer(grammars: Grammars, client: socket.socket) -> None:
    text, foreign = msgspec.msgpack.decode(_read_all(client), type=tuple[str, bool])
    try:
        grammar = grammar_from("grammar", text) if foreign else text
        _try(grammars, grammar)
        verdict = True, grammar
    except ValueError as error:
        verdict = False, f"{error!s:.400}"
    client.sendall(msgspec.msgpack.encode(verdict))


def _try(grammars: Grammars, grammar: str) -> None:
    """A short random walk shows what the masks cost, and so what they would cost a worker's other requests."""
    matcher, random = grammars.compile(grammar), np.random.default_rng(0)
    for step in range(_TRIAL_TOKENS):
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        error = matcher_error(matcher)
        if error and (step == 0 or UNSATISFIABLE not in error):  # a client's own grammar may have dead ends
            raise RequestError(error)
        if matcher.is_stopped():
            break
        matcher.consume_token(int(random.choice(allowed)))


def _read_all(connection: socket.socket) -> bytes:
    return b"".join(iter(functools.partial(connection.recv, 2**16), b""))


if __name__ == "__main__":
    _serve(Grammars(reopen_model(sys.argv[1])))
