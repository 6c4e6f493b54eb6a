"""The command line's calls to a running cluster."""

import contextlib
import http.client
import json
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from typing import Any
from urllib.parse import quote, urlencode

from batonserve.cluster.cli.credentials import find_certificate
from batonserve.errors import BatonError
from batonserve.messages import LOST_WEIGHTS

_TIMEOUT_SECONDS = 60


class Refusal(BatonError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str, key: str | None = None, certificate: str | None = None) -> None:
        """With the server's `certificate`, or one that `baton serve` has stored, it uses TLS whatever the URL says."""
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key = key
        self.tls: ssl.SSLContext | None = None
        """None stands for the system's authorities."""
        if certificate := certificate or find_certificate(url):
            self.url = self.url.replace("http://", "https://", 1)
            self.tls = _trusting_only(certificate)
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.tls)
        )

    def cluster(self) -> Any:
        return self._call("GET", "/v1/cluster")

    def models(self) -> list[Any]:
        """The cards of the model's names and of its adapters."""
        with self._response("GET", "/v1/models", None, _TIMEOUT_SECONDS) as response:
            return list(json.load(response)["data"])

    def drain(self, worker: str, draining: bool = True) -> Any:
        """Returns once the worker has heard."""
        return self._call("POST" if draining else "DELETE", f"/v1/cluster/workers/{quote(worker, safe='')}/drain")

    def config(self, changes: Any = None) -> Any:
        return self._call("GET" if changes is None else "PATCH", "/v1/cluster/config", changes)

    def assign(self, worker: str, role: str) -> Any:
        """Returns once the worker has the role."""
        return self._call("PUT", f"/v1/cluster/workers/{quote(worker, safe='')}/role", {"role": role})

    def update_weights(self, folder: str | None, seconds: float, **options: Any) -> Any:
        """Returns once every worker has them."""
        body = {"folder": folder, "timeout_seconds": seconds} | options
        return self._call("PUT", "/v1/cluster/weights", body, 2 * seconds + 2 * _TIMEOUT_SECONDS)

    def push_weights(self, seconds: float, **fields: Any) -> Any:
        """The same for weights that a worker is to read from the sender which `fields` name."""
        body = {"timeout_seconds": seconds} | fields
        return self._call("POST", "/v1/cluster/weights", body, 2 * seconds + 2 * _TIMEOUT_SECONDS)

    def order(self, path: str, seconds: float = 0, **query: Any) -> Any:
        """For vLLM's routes, which take a query and no body."""
        query |= {"timeout_seconds": seconds} if seconds else {}
        return self._call("POST", f"{path}?{urlencode(query, doseq=True)}", None, seconds + _TIMEOUT_SECONDS)

    def is_sleeping(self) -> bool:
        return bool(self._call("GET", "/is_sleeping")["is_sleeping"])

    def load_adapter(self, name: str, source: str, replace: bool) -> Any:
        body = {"lora_name": name, "lora_path": source, "load_inplace": replace}
        return self._call("POST", "/v1/load_lora_adapter", body, 10 * _TIMEOUT_SECONDS)

    def unload_adapter(self, name: str) -> Any:
        return self._call("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    def await_drained(self, worker: str) -> str:
        """Gives the state that it has come to, or "gone"."""
        while True:
            state = next((w["state"] for w in self.cluster()["workers"] if w["id"] == worker), "gone")
            if state != "draining":
                return state
            time.sleep(0.1)

    def await_health(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                self._call("GET", "/health")
                return
            except BatonError as error:
                if LOST_WEIGHTS in str(error):  # an earlier cluster's, and this one must stay up to be given new ones
                    return
                if time.monotonic() > deadline:
                    raise BatonError(f"{self.url}/health still fails after {seconds:g} s. {error}") from None
                time.sleep(0.1)

    def detokenize(self, tokens: list[int]) -> str:
        return str(self._call("POST", "/detokenize", {"tokens": tokens})["prompt"])

    def stream(self, path: str, body: Any) -> Generator[Any, None, None]:
        """The events of a chat or a completion."""
        with self._response("POST", path, body, 10 * _TIMEOUT_SECONDS) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise BatonError(str(event["error"]["message"]))
                yield event

    def _call(self, method: str, path: str, body: Any = None, timeout: float = _TIMEOUT_SECONDS) -> Any:
        with self._response(method, path, body, timeout) as response:
            return json.load(response)

    @contextlib.contextmanager
    def _response(self, method: str, path: str, body: Any, timeout: float) -> Iterator[http.client.HTTPResponse]:
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}, method=method)
            if self._key:
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            try:
                with self._opener.open(request, timeout=timeout) as response:
                    yield response
            except urllib.error.HTTPError as refusal:
                raise Refusal(refusal.code, str(json.load(refusal)["error"]["message"])) from None
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
            if isinstance(distrust := getattr(error, "reason", None), ssl.SSLCertVerificationError):
                cure = "Name it, or its authority's, in $SSL_CERT_FILE."
                raise BatonError(
                    f"{self.url}'s certificate is not trusted: {distrust.verify_message}. {cure}"
                ) from None
            raise BatonError(f"No cluster answers at {self.url}: {error}") from None


def _trusting_only(certificate: str) -> ssl.SSLContext:
    """Whatever its name and its authority, since it is known to be the server's own."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context
