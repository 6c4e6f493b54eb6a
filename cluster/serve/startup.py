"""How a replica deals with a start that fails: it tells the operators why, and tries again.

Serve gives a deployment up for good after a few failed constructors, unless one of its replicas has run and no update
is under way. So whatever may pass, such as a hub's error or a missing folder, is retried within the constructor.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from batonserve.cluster.serve.model_snapshot import ModelSnapshot
from batonserve.errors import BatonError
from batonserve.messages import StartFailure
from batonserve.router.registry.interface import Registry, RegistryError

_PAUSE_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 60
_SHOWN_SECONDS = 60
"""A failure is shown for so long after the next try is due, unless that succeeds."""
_log = logging.getLogger(__name__)
Result = TypeVar("Result")


class Startup:
    def __init__(self, deployment: str, snapshot: ModelSnapshot, registry: Registry, awaited: bool) -> None:
        """If somebody has `awaited` the deployment's first replica, a failure of that one is theirs to see at once."""
        self.weights_serial = 0
        """Of the weights that the present try is after."""
        self._deployment = deployment
        self._snapshot = snapshot
        self._registry = registry
        self._awaited = awaited
        self._name = f"{deployment} on {socket.gethostname()}"

    async def is_awaited(self) -> bool:
        """Whether the application's start still waits for this deployment."""
        return self._awaited and not await asyncio.to_thread(self._snapshot.has_started, self._deployment)

    async def retry(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """For the part of a start that leaves nothing behind when it fails."""
        logged = None
        while True:
            began = time.monotonic()
            try:
                return await attempt()
            except Exception as error:
                if await self.is_awaited():
                    raise
                cause = _cause(error)
            if cause != logged:
                _log.error("%s cannot start, and keeps trying. %s", self._name, cause)
                logged = cause
            # A try may hash a large checkpoint, which is not to take all of the node's time.
            pause = min(_PAUSE_SECONDS + time.monotonic() - began, _LONGEST_PAUSE_SECONDS)
            await self._show(cause, pause + _SHOWN_SECONDS)
            await asyncio.sleep(pause)

    @contextlib.asynccontextmanager
    async def finishing(self) -> AsyncIterator[None]:
        """For the rest of a start, after whose failure Serve starts another process."""
        try:
            yield
        except Exception as error:
            await self._show(_cause(error), _SHOWN_SECONDS)
            raise
        await asyncio.to_thread(self._snapshot.note_started, self._deployment)
        await self.withdraw_failure()

    async def withdraw_failure(self) -> None:
        with contextlib.suppress(RegistryError):
            await self._registry.set_failure(self._name, None, 0)

    async def _show(self, cause: str, seconds: float) -> None:
        failure = StartFailure(self._name, self._deployment, cause, self.weights_serial)
        with contextlib.suppress(RegistryError):
            await self._registry.set_failure(self._name, failure, seconds)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, BatonError) else f"{type(error).__name__}: {error}"
