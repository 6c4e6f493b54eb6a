"""The routes by which an administrator loads and unloads LoRA adapters."""

from typing import Annotated

import msgspec
from fastapi import FastAPI, Request, Response

from batonserve.router.api.http import json_response, read_admin_body
from batonserve.router.control.adapters import AdapterCatalog
from batonserve.settings import ADAPTER_NAME

LOAD_PATH = "/v1/load_lora_adapter"
UNLOAD_PATH = "/v1/unload_lora_adapter"
PATHS = (LOAD_PATH, UNLOAD_PATH)


class _Unload(msgspec.Struct):
    lora_name: Annotated[str, msgspec.Meta(pattern=ADAPTER_NAME.replace("$", r"\Z"))]


class _Load(_Unload):
    lora_path: Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f]+\Z", max_length=4096)]
    load_inplace: bool = False


class AdapterRoutes:
    def __init__(self, adapters: AdapterCatalog) -> None:
        self._adapters = adapters

    def add_to(self, app: FastAPI) -> None:
        app.post(LOAD_PATH)(self.load)
        app.post(UNLOAD_PATH)(self.unload)

    async def load(self, http: Request) -> Response:
        body = await read_admin_body(http, _Load)
        adapter = await self._adapters.load(body.lora_name, body.lora_path, replacing=body.load_inplace)
        return json_response({"lora_name": body.lora_name, "lora_path": adapter.folder, "digest": adapter.digest})

    async def unload(self, http: Request) -> Response:
        body = await read_admin_body(http, _Unload)
        await self._adapters.unload(body.lora_name)
        return json_response({"lora_name": body.lora_name})
