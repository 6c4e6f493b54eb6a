"""Replicas restart under real Ray Serve, while the model's folder or hub is no longer what it was."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import httpx
import pytest
from hub import running_hub
from rig import BACKEND
from served import ENVIRONMENT, SECRET, Served, baton, eventually, redis_server
from tiny import alone, engine_for, prompt, record

from batonserve.cluster.local.processes import free_port

pytestmark = pytest.mark.slow
REQUEST = record(prompt(20), 5, 0)
BODY = {"prompt": REQUEST.tokens, "max_tokens": 5, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}

_HEAD = """
import json, os, pathlib, secrets, sys, tempfile
from batonserve.cluster.local.launcher import _RAY_ENVIRONMENT
from batonserve.cluster.local.ray_node import start_ray
from batonserve.cluster.local.processes import no_survivors
from batonserve.engine.config import make_engine_config
from batonserve.settings import make_settings

os.environ.update(_RAY_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
with tempfile.TemporaryDirectory(dir="/tmp") as folder, no_survivors():
    settings = make_settings(model="toy", load_format="dummy", device="cpu")
    start_ray(pathlib.Path(folder), make_engine_config(settings), print)
    import ray
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
    for line in sys.stdin:
        _get_global_client().deploy_apps(ServeDeploySchema(**json.loads(line)))
    ray.shutdown()
"""


@pytest.fixture(scope="module")
def models(checkpoints):
    """Two folders, each with its answer."""
    folders = checkpoints.get(), checkpoints.get(seed=1)
    return [(folder, [step[0] for step in alone(engine_for(folder), [REQUEST])[0]]) for folder in folders]


def state(http):
    with contextlib.suppress(httpx.TransportError):
        if (reply := http.get("/v1/cluster")).is_success:
            return reply.json()
    return {"workers": [], "problems": []}


def tokens(http):
    return http.post("/v1/completions", json=BODY).json()["choices"][0]["token_ids"]


def kill_workers(http):
    dead = state(http)["workers"]
    for worker in dead:
        os.kill(worker["pid"], signal.SIGKILL)
    eventually(lambda: not {worker["id"] for worker in dead} & {worker["id"] for worker in state(http)["workers"]})


def await_problem(http, cause):
    eventually(lambda: any(cause in problem["cause"] for problem in state(http)["problems"]), 300)


def await_recovery(http):
    eventually(lambda: state(http)["workers"] and not state(http)["problems"], 300)


def test_a_cluster_keeps_its_model_while_its_folder_is_overwritten_or_gone(models, tmp_path):
    (old, old_answer), (new, new_answer) = models
    folder = shutil.copytree(old, tmp_path / "model")
    with Served(folder, "--device", "cpu", "--cpu-threads", 1, "--prefill", 0) as served:
        http = served.http
        chat = http.post("/tokenize", json=CHAT).json()
        shutil.copytree(new, folder, dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text("Another template")
        ingress = next(p for p in served.processes() if "baton:ingress" in " ".join(p.cmdline()))
        kill_workers(http)
        ingress.kill()
        await_problem(http, "not those that the cluster started with")
        assert http.post("/tokenize", json=CHAT).json() == chat

        shutil.rmtree(folder)
        await_problem(http, "is not a folder")
        for reply in (http.post("/v1/completions", json=BODY), http.get("/health")):
            assert reply.status_code == 503 and "is not a folder" in reply.text
        assert not served.workers() and "is not a folder" in " ".join(
            baton("status", "--url", served.url).stdout.split()
        )

        shutil.copytree(old, folder)
        await_recovery(http)
        assert tokens(http) == old_answer

        shutil.copytree(new, folder, dirs_exist_ok=True)
        assert baton("weights", folder, "--url", served.url).returncode == 0
        kill_workers(http)
        assert tokens(http) == new_answer


def test_a_serve_config_stays_at_its_commit_through_errors_of_the_hub(models, tmp_path):
    (old, old_answer), (new, new_answer) = models
    port = free_port()
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
    with running_hub() as hub, redis_server(tmp_path) as url:
        hub.push(old)
        hub.refuses_weights = True
        environment = ENVIRONMENT | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        environment |= {"HF_HUB_OFFLINE": "0", "BATON_REDIS": url, "BATON_CLUSTER_SECRET": SECRET}
        command = [sys.executable, "-c", _HEAD, str(port)]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, bufsize=0) as head:

            def deploy(**more):
                args = {"model": "team/mine", "device": "cpu", "backend": BACKEND, "prefill": 0, "cpu_threads": 1}
                app = {"name": "baton", "import_path": "batonserve.cluster.deployed:application", "args": args | more}
                head.stdin.write(json.dumps({"applications": [app]}).encode() + b"\n")

            deploy(tensor_parallel_size=2)
            await_problem(http, "could not be fetched")
            hub.push(new)
            hub.refuses_weights = False
            await_recovery(http)
            (ingress,) = state(http)["ingresses"]
            deploy(tensor_parallel_size=2)
            assert tokens(http) == old_answer

            shutil.rmtree(tmp_path / "cache")
            kill_workers(http)
            assert tokens(http) == old_answer
            assert [each["id"] for each in state(http)["ingresses"]] == [ingress["id"]]  # nothing else was restarted

            deploy(revision="main")
            eventually(lambda: [worker["ranks"] for worker in state(http)["workers"]] == [1], 300)
            assert eventually(lambda: state(http)["workers"] and tokens(http)) == new_answer
