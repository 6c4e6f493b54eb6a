"""One bare connection to Redis: the client's pool and retries take several times as long as a call itself."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator
from importlib import resources
from typing import Any

import redis.asyncio
import redis.exceptions

from batonserve.router.registry.interface import RegistryError
from batonserve.router.registry.sentinels import SCHEME_ENDING, Sentinels

_WRONG_MODES = {
    b"cluster": "it is a Redis Cluster, which Baton does not support. Use a single Redis, with Sentinel for failover",
    b"sentinel": f"it is a sentinel. Name it as redis{SCHEME_ENDING}HOST:PORT/NAME",
}


class RedisConnection:
    def __init__(self, url: str, script: str) -> None:
        """`script` names a Lua file of this package."""
        self._sentinels = Sentinels(url) if SCHEME_ENDING in url else None
        url = self._sentinels.primary_url if self._sentinels else url
        self._connection = redis.asyncio.ConnectionPool.from_url(url, socket_timeout=None).make_connection()
        self._script = (resources.files(__package__) / script).read_bytes()
        self._digest = hashlib.sha1(self._script).hexdigest()
        self._calling = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self, seconds: float) -> AsyncIterator[None]:
        """Calls are made within one. Its time limit includes the wait for it."""
        try:
            async with asyncio.timeout(seconds), self._calling:
                yield
        except (redis.exceptions.RedisError, OSError) as error:
            raise RegistryError(str(error) or f"no answer within {seconds:g} s") from error

    async def run_script(self, key: str, *arguments: Any) -> Any:
        """Every operation may be repeated, which a restarted Redis makes necessary."""
        try:
            return await self._call("EVALSHA", self._digest, 1, key, *arguments)
        except (redis.exceptions.NoScriptError, redis.exceptions.ConnectionError):
            return await self._call("EVAL", self._script, 1, key, *arguments)

    async def run_command(self, *command: Any) -> Any:
        """It may be repeated too."""
        try:
            return await self._call(*command)
        except redis.exceptions.ConnectionError:
            return await self._call(*command)

    async def aclose(self) -> None:
        await self._connection.disconnect()
        if self._sentinels:
            await self._sentinels.aclose()

    async def _call(self, *command: Any) -> Any:
        try:
            if not self._connection.is_connected:
                await self._connect()
            await self._connection.send_command(*command)
            return await self._connection.read_response()
        except redis.exceptions.NoScriptError:
            raise
        except BaseException:  # or the next call would read this one's answer
            await self._connection.disconnect(nowait=True)
            raise

    async def _connect(self) -> None:
        """Any failure ends the connection, so after a failover the next call finds the new primary."""
        if self._sentinels:
            self._connection.host, self._connection.port = await self._sentinels.find_primary()
        await self._connection.send_command("INFO", "server")
        with contextlib.suppress(redis.exceptions.ResponseError):  # a user may lack this command
            about = await self._connection.read_response()
            for mode, refusal in _WRONG_MODES.items():
                if b"_mode:" + mode in about:
                    raise RegistryError(refusal)
