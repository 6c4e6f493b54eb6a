"""Gives Serve's HAProxy what it lacks: TLS, a restart as soon as it dies, and 503 where it has no ingress to go to.

Serve has no hook for these, so importing this module changes Serve's own. Ray preloads it in each of its processes.
"""

import asyncio
import json
import logging
from pathlib import Path
from typing import Any

from ray.serve._private import haproxy

_WATCH_SECONDS = 0.1
_AFTER_FAILED_START_SECONDS = 1
_MESSAGE = "No ingress takes requests at this moment."
_BODY = json.dumps({"error": {"message": _MESSAGE, "type": "server_error", "param": None, "code": None}})
_HEADERS = "Content-Type: application/json", f"Content-Length: {len(_BODY)}", "Retry-After: 1"
_UNAVAILABLE = "\r\n".join(["HTTP/1.1 503 Service Unavailable", *_HEADERS, "", _BODY])

_WITH_TLS = "{%% if config.http_options.ssl_certfile %%} %s{%% endif %%}"
# An ingress has the certificate of the cluster's public name, which says nothing of its own address.
_TO_INGRESS = _WITH_TLS % "ssl verify none"
_INSERTIONS = {
    "bind {{ config.frontend_host }}:{{ config.frontend_port }}": _WITH_TLS % "ssl crt {{ config.socket_path }}.pem",
    "\nbackend default_backend": """
    {%- if not backends %}
    http-request return status 503 errorfile {{ config.error_file_path }}
    {%- endif %}""",
    "server {{ server.name }} {{ server.host }}:{{ server.port }} check": _TO_INGRESS,
    "{{ backend.fallback_server.host }}:{{ backend.fallback_server.port }} check": _TO_INGRESS,
}
"""What goes after each of these parts of Serve's template."""
_log = logging.getLogger("ray.serve")


class WatchedHAProxy(haproxy.HAProxyApi):
    _proc: asyncio.subprocess.Process | None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._starting = asyncio.Lock()
        self._watchdog: asyncio.Task[None] | None = None
        Path(str(self.cfg.error_file_path)).write_bytes(_UNAVAILABLE.encode())  # in place of a 500
        options = self.cfg.http_options
        for suffix, target in ((".pem", options.ssl_certfile), (".pem.key", options.ssl_keyfile)):
            link = Path(self.cfg.socket_path + suffix)  # HAProxy finds a key only by its certificate's name
            link.unlink(missing_ok=True)
            if target:
                link.symlink_to(target)

    async def start(self) -> None:
        await super().start()
        self._watchdog = asyncio.create_task(self._watch())

    async def stop(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        await super().stop()

    async def _start_and_wait_for_haproxy(self, *arguments: str, **keywords: Any) -> asyncio.subprocess.Process:
        """One that has outlived its manager would keep its share of the connections, and never hear of a change."""
        orphan = None if arguments else await self._get_running_pid()
        takeover = ("-sf", str(orphan)) if orphan else ()
        return await super()._start_and_wait_for_haproxy(*arguments, *takeover, **keywords)

    async def _graceful_reload(self) -> None:
        async with self._starting:
            await self._restart_if_dead()
            await super()._graceful_reload()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                async with self._starting:
                    await self._restart_if_dead()
            except (RuntimeError, OSError) as error:  # Serve replaces the manager if this lasts
                _log.error("HAProxy does not start again: %s", error)
                await asyncio.sleep(_AFTER_FAILED_START_SECONDS)

    async def _restart_if_dead(self) -> None:
        if self._proc and not self._is_running():
            _log.warning("HAProxy has died. Starting another.")
            self._proc = await self._start_and_wait_for_haproxy()


def _amended(template: str) -> str:
    for part, insertion in _INSERTIONS.items():
        if template.count(part) != 1:
            raise RuntimeError(f"This release of Ray has another template for HAProxy, without {part!r}.")
        template = template.replace(part, part + insertion)
    return template


haproxy.HAPROXY_CONFIG_TEMPLATE = _amended(haproxy.HAPROXY_CONFIG_TEMPLATE)
haproxy.HAProxyApi = WatchedHAProxy
