"""An ingress that starts on the model of the application's start, whatever has become of its folder."""

import asyncio
from dataclasses import replace
from typing import Any

from batonserve.cluster.serve.ingress_replica import IngressReplica
from batonserve.cluster.serve.model_snapshot import Pin
from batonserve.cluster.serve.replica_process import prepare_process
from batonserve.cluster.serve.replica_spec import Blueprint
from batonserve.cluster.serve.startup import Startup
from batonserve.errors import BatonError


class PinnedIngress(IngressReplica):
    async def __init__(  # type: ignore[misc]
        self, blueprint: Blueprint, pin: Pin, awaited: bool, *workers: Any
    ) -> None:
        prepare_process(blueprint.environment)
        startup = Startup("ingress", pin, blueprint.registry.connect(), awaited)
        plan = await startup.retry(lambda: asyncio.to_thread(pin.plan_here))
        async with startup.finishing():
            try:
                await super().__init__(replace(blueprint, plan=plan), *workers)
            except BatonError as error:  # the user knows the model's folder, and not its copy
                raise BatonError(str(error).replace(str(plan.source.folder), plan.source.origin)) from None
