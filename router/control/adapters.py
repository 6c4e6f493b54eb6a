"""The LoRA adapters that requests can name.

Loading gives a name to an adapter's folder and digest. These go with each request, and a worker reads the files.
"""

import asyncio
import contextlib

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError, RequestError
from batonserve.messages import Adapter
from batonserve.models.loading.peft import identify
from batonserve.router.control import weight_checks
from batonserve.router.control.controller import Controller
from batonserve.router.control.desired_state import DesiredState
from batonserve.router.registry.interface import ATTENDANCE_SECONDS
from batonserve.settings import ANY_MODEL, MAX_ADAPTERS

_POLL_SECONDS = 0.05


class AdapterCatalog:
    def __init__(self, engine_config: EngineConfig, controller: Controller) -> None:
        self._engine_config = engine_config
        self._controller = controller
        self._settings = engine_config.settings
        self._changing = asyncio.Lock()

    @property
    def named(self) -> dict[str, Adapter]:
        return self._named(self._controller.desired) if self._settings.adapts else {}

    async def load(self, name: str, path: str, replacing: bool) -> Adapter:
        settings = self._settings
        if not settings.adapts:
            raise RequestError("Adapters need a cluster that was started with --enable-lora.")
        if name in (*ANY_MODEL, *settings.model_names):
            raise RequestError(f"{name} is a name of the base model.", "lora_name")
        async with self._changing:
            try:
                config = self._engine_config.source.config
                adapter = await asyncio.to_thread(identify, path, config, settings.max_lora_rank)
            except BatonError as error:
                raise RequestError(str(error), "lora_path") from None
            await weight_checks.inspect(self._controller.dispatcher, adapter.folder, adapter.digest)
            await self._name(name, adapter, replacing)
        return adapter

    async def unload(self, name: str) -> None:
        await self._name(name, None, replacing=True)

    def _named(self, desired: DesiredState) -> dict[str, Adapter]:
        both = self._engine_config.adapters | desired.adapters.get(self._settings.model, {})
        return {name: adapter for name, adapter in both.items() if adapter}

    async def _name(self, name: str, adapter: Adapter | None, replacing: bool) -> None:
        """Give a name to an adapter, or with None take it away."""
        model = self._settings.model

        def revise(desired: DesiredState) -> DesiredState:
            named = self._named(desired)
            if not (adapter or name in named):
                raise RequestError(f"There is no adapter {name}.", "lora_name", 404, "model_not_found")
            if named.get(name, adapter) != adapter and not replacing:
                raise RequestError(f"Another adapter is called {name}. load_inplace replaces it.", "lora_name", 409)
            if name not in named and len(named) >= MAX_ADAPTERS:
                raise RequestError(f"The cluster has {MAX_ADAPTERS} adapters, which is the most.", status=409)
            changed = desired.adapters.get(model, {}) | {name: adapter}
            kept = {key: each for key, each in changed.items() if each or key in self._engine_config.adapters}
            cause = f"An operator {'loaded' if adapter else 'unloaded'} the adapter {name}"
            return desired.with_adapters(model, kept, cause)

        await self._controller.ask(revise)
        await self._wait_for_ingresses(self._controller.desired.revision)

    async def _wait_for_ingresses(self, revision: int) -> None:
        """Until each of the others has read it, or would have been given up for dead."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * ATTENDANCE_SECONDS):
                while any(report.desired_revision < revision for report in self._controller.ingresses[1:]):
                    await asyncio.sleep(_POLL_SECONDS)
