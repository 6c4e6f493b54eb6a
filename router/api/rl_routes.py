"""The routes by which an operator or a trainer changes the weights, or has the cluster sleep."""

import asyncio
from typing import Annotated, Literal, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response

from batonserve.errors import RequestError
from batonserve.messages import PauseMode, SleepTag, WeightsSender
from batonserve.router.api.http import json_response, read_admin_body
from batonserve.router.control.controller import Controller
from batonserve.router.control.weight_updates import WeightUpdates

PATHS = ("/sleep", "/wake_up", "/is_sleeping", "/reset_prefix_cache")
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=86400)]
_Text = Annotated[str, msgspec.Meta(pattern=r"^[\w.:@+/-]+\Z", max_length=128)]
Query = TypeVar("Query")


class _Change(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    timeout_seconds: _Seconds = 600
    mode: PauseMode = "wait"
    weight_version: _Text | None = None


class _Folder(_Change):
    folder: Annotated[str, msgspec.Meta(pattern=r"^/[^\x00-\x1f]*\Z", max_length=4096)] | None


class _Push(_Change):
    name: _Text
    host: _Text
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    secret: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class _Sleep(msgspec.Struct, forbid_unknown_fields=True):
    level: Literal[1, 2] = 1
    mode: PauseMode = "wait"
    timeout_seconds: _Seconds = 600


class _WakeUp(msgspec.Struct, forbid_unknown_fields=True):
    tags: list[SleepTag] = []
    timeout_seconds: _Seconds = 600


class RLRoutes:
    """Each change is shielded: a client that hangs up must not leave the cluster paused with nobody to turn it back."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._fleet = controller.dispatcher.fleet
        self._updates = WeightUpdates(controller)

    def add_to(self, app: FastAPI) -> None:
        app.put("/v1/cluster/weights")(self.load_folder)
        app.post("/v1/cluster/weights")(self.push)
        app.post("/sleep")(self.sleep)
        app.post("/wake_up")(self.wake_up)
        app.get("/is_sleeping")(self.is_sleeping)
        app.post("/reset_prefix_cache")(self.reset_prefix_cache)

    async def load_folder(self, http: Request) -> Response:
        body = await read_admin_body(http, _Folder)
        version = body.weight_version or ""
        order = await asyncio.shield(self._updates.load_folder(body.folder, version, body.mode, body.timeout_seconds))
        return json_response({"folder": body.folder} | self._describe(order.weight_version))

    async def push(self, http: Request) -> Response:
        body = await read_admin_body(http, _Push)
        trainer = WeightsSender(body.name, body.host, body.port)
        secret = bytes.fromhex(body.secret)
        version = body.weight_version or ""
        order = await asyncio.shield(self._updates.push(trainer, secret, version, body.mode, body.timeout_seconds))
        return json_response(self._describe(order.weight_version))

    async def sleep(self, http: Request) -> Response:
        query = _read_query(http, _Sleep)
        await asyncio.shield(self._updates.set_sleep(query.level, query.mode, query.timeout_seconds))
        return await self.is_sleeping()

    async def wake_up(self, http: Request) -> Response:
        """Waking only the weights is left for later, since a push needs none of the card's memory."""
        query = _read_query(http, _WakeUp)
        if "kv_cache" in query.tags or not query.tags:
            await asyncio.shield(self._updates.set_sleep(0, "wait", query.timeout_seconds))
        return await self.is_sleeping()

    async def is_sleeping(self) -> Response:
        await self._fleet.catch_up(self._controller.sync)
        return json_response({"is_sleeping": bool(self._controller.weights.sleep)})

    async def reset_prefix_cache(self) -> Response:
        await self._updates.reset_prefix_cache()
        return json_response({"success": True})

    def _describe(self, version: str) -> dict[str, str | None]:
        """A cluster that is asleep loads the weights, and so finds their fingerprint, only as it wakes."""
        fingerprint = None if self._controller.weights.sleep else self._fleet.fingerprint()
        return {"weight_version": version, "system_fingerprint": fingerprint}


def _read_query(http: Request, kind: type[Query]) -> Query:
    given = {name: http.query_params.getlist(name) for name in http.query_params}
    fields = {name: values if name == "tags" else values[-1] for name, values in given.items()}
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The query is not valid: {error!s:.200}.") from None
