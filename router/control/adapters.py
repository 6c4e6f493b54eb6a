"""The LoRA adapters that requests can name.

Loading gives a name to an adapter's folder and digest. These go with each request, and a worker reads the files.
"""

import asyncio
import contextlib

from batonserve.engine.config import Plan
from batonserve.errors import BatonError, RequestError
from batonserve.messages import Adapter
from batonserve.models.loading.peft import identify
from batonserve.router.control import weight_rollout
from batonserve.router.control.controller import Steward
from batonserve.router.control.desired_state import Goal
from batonserve.router.registry.interface import ATTENDANCE_SECONDS
from batonserve.settings import ANY_MODEL, MAX_ADAPTERS

_POLL_SECONDS = 0.05


class Adapters:
    def __init__(self, plan: Plan, steward: Steward) -> None:
        self._plan = plan
        self._steward = steward
        self._settings = plan.settings
        self._changing = asyncio.Lock()

    @property
    def named(self) -> dict[str, Adapter]:
        return self._named(self._steward.goal) if self._settings.adapts else {}

    async def load(self, name: str, path: str, replacing: bool) -> Adapter:
        settings = self._settings
        if not settings.adapts:
            raise RequestError("Adapters need a cluster that was started with --enable-lora.")
        if name in (*ANY_MODEL, settings.served_model_name or settings.model):
            raise RequestError(f"{name} is a name of the base model.", "lora_name")
        async with self._changing:
            try:
                config = self._plan.source.config
                adapter = await asyncio.to_thread(identify, path, config, settings.max_lora_rank)
            except BatonError as error:
                raise RequestError(str(error), "lora_path") from None
            await weight_rollout.inspect(self._steward.dispatcher, adapter.folder, adapter.digest)
            await self._name(name, adapter, replacing)
        return adapter

    async def unload(self, name: str) -> None:
        await self._name(name, None, replacing=True)

    def _named(self, goal: Goal) -> dict[str, Adapter]:
        both = self._plan.adapters | goal.adapters.get(self._settings.model, {})
        return {name: adapter for name, adapter in both.items() if adapter}

    async def _name(self, name: str, adapter: Adapter | None, replacing: bool) -> None:
        """Give a name to an adapter, or with None take it away."""
        model = self._settings.model

        def revise(goal: Goal) -> Goal:
            named = self._named(goal)
            if not (adapter or name in named):
                raise RequestError(f"There is no adapter {name}.", "lora_name", 404, "model_not_found")
            if named.get(name, adapter) != adapter and not replacing:
                raise RequestError(f"Another adapter is called {name}. load_inplace replaces it.", "lora_name", 409)
            if name not in named and len(named) >= MAX_ADAPTERS:
                raise RequestError(f"The cluster has {MAX_ADAPTERS} adapters, which is the most.", status=409)
            changed = goal.adapters.get(model, {}) | {name: adapter}
            kept = {key: each for key, each in changed.items() if each or key in self._plan.adapters}
            cause = f"An operator {'loaded' if adapter else 'unloaded'} the adapter {name}"
            return goal.with_adapters(model, kept, cause)

        await self._steward.ask(revise)
        await self._wait_for_ingresses(self._steward.goal.revision)

    async def _wait_for_ingresses(self, revision: int) -> None:
        """Until each of the others has read it, or would have been given up for dead."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * ATTENDANCE_SECONDS):
                while any(report.goal < revision for report in self._steward.ingresses[1:]):
                    await asyncio.sleep(_POLL_SECONDS)
