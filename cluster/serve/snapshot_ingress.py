"""An ingress that starts on the model of the application's start, whatever has become of its folder."""

import asyncio
import sys
from dataclasses import replace
from typing import Any

from batonserve.cluster.serve.ingress_replica import IngressReplica
from batonserve.cluster.serve.model_snapshot import ModelSnapshot
from batonserve.cluster.serve.replica_process import prepare_process
from batonserve.cluster.serve.replica_spec import ReplicaSpec
from batonserve.cluster.serve.startup import Startup
from batonserve.cluster.text_only_imports import import_transformers_without_torch
from batonserve.errors import BatonError

_GIL_TURN_SECONDS = 0.001
"""The event loop gives up the GIL at each read or write, and then waits this long for a thread with a large body."""


class SnapshotIngress(IngressReplica):
    async def __init__(  # type: ignore[misc]
        self, replica_spec: ReplicaSpec, snapshot: ModelSnapshot, awaited: bool, *workers: Any
    ) -> None:
        prepare_process(replica_spec, "ingress")
        sys.setswitchinterval(_GIL_TURN_SECONDS)
        startup = Startup("ingress", snapshot, replica_spec.registry.connect(), awaited)
        engine_config = await startup.retry(lambda: asyncio.to_thread(snapshot.config_here))
        async with startup.finishing():
            import_transformers_without_torch()
            try:
                await super().__init__(replace(replica_spec, engine_config=engine_config), *workers)
            except BatonError as error:  # the user knows the model's folder, and not its copy
                source = engine_config.source
                raise BatonError(str(error).replace(str(source.folder), source.origin)) from None
