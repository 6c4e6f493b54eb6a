"""A real `baton serve` in a process of its own."""

import contextlib
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import msgspec
import openai
import psutil
from rig import BACKEND

from batonserve.cluster.local.processes import free_port

_ROOT = Path(__file__).parents[1]
_PATHS = [str(_ROOT / "src"), str(_ROOT / "tests/quick_start"), *sys.path[1:]]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(_PATHS)}
_STATE = tempfile.TemporaryDirectory()
ENVIRONMENT["XDG_STATE_HOME"] = _STATE.name
SECRET = "the secret of the tests' clusters"
BATON = [sys.executable, "-m", "batonserve"]


def eventually(condition, seconds=120):
    """Wait for a state that is bound to come. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.05)
    return result


def baton(*arguments, **options):
    command = [*BATON, *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=500, **options)


def _with_strict_pools(flags):
    if "--scaling" not in flags:
        flags += "--scaling", "{}"
    place = flags.index("--scaling") + 1
    flags[place] = json.dumps({"strict_pools": True} | json.loads(flags[place]))
    return flags


class Served:
    def __init__(
        self, model, *flags, command=BATON, environment=ENVIRONMENT, host="127.0.0.1", key="none", strict=True, tls=None
    ):
        """Unless the pools are `strict`, a cluster with so little load would hand nothing over."""
        flags = _with_strict_pools(list(flags)) if strict else flags
        self.model, self.port = str(model), free_port()
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        flags = (*flags, "--ssl-certfile", tls[0], "--ssl-keyfile", tls[1]) if tls else flags
        trust = ssl.create_default_context(cafile=tls[0]) if tls else True
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        logs = "--log-dir", f"{self._folder.name}/logs"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    *command,
                    "serve",
                    self.model,
                    "--port",
                    str(self.port),
                    "--backend",
                    BACKEND,
                    *logs,
                    *("--audit-share", "0"),  # or the workers' counts would not be the tests' own
                    *map(str, flags),
                ],
                env=environment,
                cwd=self._folder.name,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.http = httpx.Client(
            base_url=self.url, timeout=300, trust_env=False, verify=trust, headers={"authorization": f"Bearer {key}"}
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(verify=trust)
        )

    def __enter__(self):
        try:
            eventually(lambda: "Ready at" in self.log or self.process.poll() is not None, 500)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.interrupt()
        print(self.log)
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def admin_key_file(self):
        return Path(re.search(r"Admin key: in (\S+)", self.log)[1])

    @property
    def admin_headers(self):
        return {"authorization": f"Bearer {self.admin_key_file.read_text().strip()}"}

    def log_files(self, process="*"):
        return sorted(Path(self._folder.name).glob(f"logs/*-{process}-*"))

    def interrupt(self):
        """Ctrl-C signals the whole foreground group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(120)

    def processes(self):
        return [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]

    def cluster(self):
        return self.http.get("/v1/cluster").json()

    def workers(self, role=None):
        return [worker for worker in self.cluster()["workers"] if role in (None, worker["role"])]

    def states(self, role=None):
        return [worker["state"] for worker in self.workers(role)]

    @contextlib.contextmanager
    def drained(self, worker):
        path = f"/v1/cluster/workers/{worker}/drain"
        try:
            assert self.http.post(path, headers=self.admin_headers).status_code == 200
            yield
        finally:
            assert self.http.delete(path, headers=self.admin_headers).status_code == 200

    def total(self, field, role=None):
        return sum(worker[field] for worker in self.workers(role))

    def clean(self):
        return not any(w["blocks_held"] or w["running"] or w["waiting"] or w["load_score"] for w in self.workers())

    def complete(self, prompt, stream=False, **options):
        """Options that the client does not know go in the body as they are."""
        return self.client.completions.create(model=self.model, prompt=prompt, stream=stream, extra_body=options)

    def chat(self, content, stream=False, **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(
            model=self.model, messages=messages, stream=stream, extra_body=options
        )

    def answer(self, record, stream=False):
        """For a record: each token with its logprob, as they arrive."""
        options = msgspec.to_builtins(record.params)
        reply = self.complete(record.tokens, stream, **options | {"ignore_eos": True, "return_token_ids": True})
        for chunk in reply if stream else [reply]:
            yield from zip(chunk.choices[0].token_ids, chunk.choices[0].logprobs.token_logprobs, strict=True)


def self_signed(folder):
    """A certificate for the loopback, and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    making = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=loopback"]
    making += ["-addext", "subjectAltName=IP:127.0.0.1,IP:127.0.0.2", "-keyout", key, "-out", certificate]
    subprocess.run(making, check=True, capture_output=True)
    return certificate, key


@contextlib.contextmanager
def redis_server(folder, *flags, port=None):
    port, tls = str(port or free_port()), "--tls-key-file" in flags
    ports = ["--port", "0", "--tls-port", port] if tls else ["--port", port]
    command = ["redis-server", *ports, "--bind", "127.0.0.1", "--save", "", "--dir", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("ready to accept" in line.lower() for line in process.stdout)
            yield f"redis{'s' * tls}://127.0.0.1:{port}"
        finally:
            process.kill()
