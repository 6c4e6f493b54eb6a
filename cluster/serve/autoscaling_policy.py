"""The autoscaling policy of Baton's deployments, which is the only writer of their replica counts.

It follows the autoscaler, through Ray's key-value store. Anything in a policy's own arguments would restart every
replica when it changed, and Serve's bounds would count a worker by its deployment instead of its role.
"""

import asyncio
import json
import math
from typing import Any

from ray.exceptions import RayError
from ray.experimental import internal_kv

from batonserve.router.registry.interface import RegistryError
from batonserve.scaling import Counts

_READ_SECONDS = 0.5


class ServeReplicas:
    def __init__(self, topic: str) -> None:
        self._key = f"baton:1:{topic}:replicas"

    def seed(self, counts: Counts) -> Counts:
        """Gives the counts that an application of this topic already has, if any, so that a new version keeps them."""
        internal_kv._internal_kv_put(self._key, json.dumps(counts), overwrite=False)
        return self.now()

    def now(self) -> Counts:
        return dict(json.loads(internal_kv._internal_kv_get(self._key) or "{}"))

    async def read(self) -> Counts:
        return dict(await _from_the_head(self.now))

    async def write(self, counts: Counts) -> None:
        await _from_the_head(internal_kv._internal_kv_put, self._key, json.dumps(counts))


class FollowAutoscaler:
    def __init__(self, topic: str) -> None:
        self._replicas = ServeReplicas(topic)
        self._counts: Counts = {}
        self._read_at = -math.inf

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        if abs(context.current_time - self._read_at) > _READ_SECONDS:
            self._counts, self._read_at = self._replicas.now(), context.current_time
        return self._counts.get(context.deployment_name, context.target_num_replicas), {}


async def _from_the_head(*call: Any) -> Any:
    try:
        return await asyncio.to_thread(*call)
    except RayError as error:
        raise RegistryError(f"Ray's head does not answer: {error}") from None
