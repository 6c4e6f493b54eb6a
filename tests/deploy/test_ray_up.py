"""`ray up deploy/cluster.yaml` on two bare hosts, with only the addresses, the login and the model filled in."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import msgspec
import pytest
import yaml
from hosts import HEAD, OPERATOR, WORKER, Hosts
from served import eventually
from tiny import alone, engine_for, prompt, record

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]
NODE = "'~/baton/deploy/node'"


class Launched:
    def __init__(self, hosts, model):
        self.hosts, self.checkout, self.engine = hosts, hosts.folder / "checkout", engine_for(model)
        names = subprocess.run(
            ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, capture_output=True, text=True
        )
        for name in names.stdout.splitlines():
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.checkout / name, follow_symlinks=False)
        cluster, self.config = (
            yaml.safe_load((ROOT / "deploy" / n).read_text()) for n in ("cluster.yaml", "serve.yaml")
        )
        cluster["auth"]["ssh_private_key"] = str(hosts.key)
        for commands in (cluster["head_start_ray_commands"], cluster["worker_start_ray_commands"]):
            commands[0] += " --num-cpus 1 --object-store-memory 80000000"  # room for one worker on each
        (self.checkout / "deploy/cluster.yaml").write_text(yaml.dump(cluster))
        (application,) = self.config["applications"]
        application["args"] |= {"model": str(model), "device": "cpu", "cpu_threads": 1, "worker_timeout_seconds": 30}
        application["deployments"][0]["max_replicas_per_node"] = 1
        self.live = application["deployments"][0]["user_config"]
        self.live["strict_pools"] = True  # or so light a load would hand nothing over
        (self.checkout / "deploy/serve.yaml").write_text(yaml.dump(self.config))

    def up(self):
        self.hosts.run(f"cd {self.checkout}; ray up --yes --no-config-cache deploy/cluster.yaml")
        self.keys = dict(line.split("=") for line in (self.hosts.folder / HEAD / ".baton/env").read_text().split())
        eventually(self.whole, 300)

    def whole(self):
        launcher = self.hosts.run("cat /tmp/ray/session_latest/logs/monitor.out", HEAD)
        assert "update-failed" not in launcher, launcher[-4000:]
        time.sleep(1)
        clusters = [self.call("/v1/cluster", at=node) for node in (HEAD, WORKER)]
        return all(len(cluster.get(part, ())) == 2 for cluster in clusters for part in ("workers", "ingresses"))

    def call(self, path, body=None, at=HEAD, method=None, key="BATON_API_KEY"):
        options = f"-H 'authorization: Bearer {self.keys[key]}' {'-d @-' * bool(body)} {f'-X {method}' * bool(method)}"
        printed = self.hosts.run(f"curl -s -m 100 {options} {at}:8000{path}", check=False, input=json.dumps(body))
        return json.loads(printed) if printed.startswith("{") else {}

    def check_an_answer(self, seed, at=HEAD):
        request = record(prompt(100, seed), 20, seed)
        body = msgspec.to_builtins(request.params) | {
            "prompt": request.tokens,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        (choice,) = self.call("/v1/completions", body, at)["choices"]
        found = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
        assert found == [step[:2] for step in alone(self.engine, [request])[0]]

    def check_host(self, node):
        """Its processes can hold the default --max-concurrency, and other users cannot read its files."""
        for pattern in ("^ray::ServeReplica:baton:ingress", "^ray::ServeReplica:baton:[pd]", "^[^ ]*/haproxy "):
            limit = self.hosts.run(f"prlimit --nofile --noheadings -o SOFT --pid $(pgrep -nf '{pattern}')", node)
            assert int(limit) > 2 * 4096
        sockets = self.hosts.run("ss -Hlx | grep -o '/tmp/haproxy-serve/[^/]*' | sort -u", node).split()
        paths = ["~/.baton", "~/.baton/env", "/tmp/ray/session_latest/logs/raylet.out", *sockets]
        modes = self.hosts.run(f"stat -Lc %a {' '.join(paths)}", node).split()
        assert "503" in self.hosts.run("head -qn1 /tmp/haproxy-serve/*/500.http", node)  # so Ray has preloaded ours
        assert sockets and all(mode.endswith("00") for mode in modes), modes

    def workers(self):
        return {worker["id"]: worker for worker in self.call("/v1/cluster").get("workers", ())}

    def deploy(self):
        (self.hosts.folder / HEAD / "edited.yaml").write_text(yaml.dump(self.config))
        self.hosts.ssh(HEAD, f"{NODE} serve deploy edited.yaml")


@pytest.fixture(scope="module")
def launched(checkpoints, tmp_path_factory):
    hosts = Hosts(tmp_path_factory.mktemp("hosts"))
    try:
        hosts.boot(HEAD)
        hosts.boot(WORKER)
        hosts.start_redis_service(HEAD)
        yield Launched(hosts, checkpoints.get())
    finally:
        hosts.close()


def test_kv_crosses_between_nodes_and_the_serve_config_is_edited_live(launched):
    launched.up()
    launched.check_an_answer(1)
    decode, prefill = eventually(lambda: (w := list(launched.workers().values()))[0]["kv_bytes_received"] and w)
    assert decode["host"] != prefill["host"] and decode["kv_transports"] == {prefill["id"]: "tcp"}
    assert "1 prefill, 1 decode and 2 ingress" in launched.hosts.ssh(HEAD, f"{NODE} baton status")
    assert launched.hosts.run(f"redis-cli -h {HEAD} -p 6380 keys '*'").startswith("NOAUTH")
    for node in (HEAD, WORKER):
        launched.check_host(node)

    launched.live["decode"] |= {"min_replicas": 2, "max_replicas": 2}
    launched.live["prefill"] |= {"min_replicas": 0, "max_replicas": 0}
    launched.deploy()
    assert eventually(lambda: launched.workers()[prefill["id"]]["role"] == "decode")
    settings = launched.call("/v1/cluster/config")["settings"]
    launched.live["decode"] |= {"inter_token_ms": 20, "max_replicas": 1}
    launched.deploy()
    assert "above decode.max_replicas" in eventually(lambda: launched.call("/v1/cluster/config")["refusal"])
    assert launched.call("/v1/cluster/config")["settings"] == settings
    assert launched.workers().keys() == {decode["id"], prefill["id"]}
    launched.check_an_answer(2)


def test_a_parallel_group_spans_the_nodes(launched):
    if not vars(launched).get("keys"):
        launched.up()
    launched.config["applications"][0]["args"]["tensor_parallel_size"] = 2
    launched.live["prefill"] |= {"min_replicas": 0, "max_replicas": 0}
    launched.live["decode"] |= {"min_replicas": 1, "max_replicas": 1}
    launched.deploy()
    eventually(lambda: [worker["ranks"] for worker in launched.workers().values()] == [2], 300)
    launched.check_an_answer(6)


def test_with_a_redis_off_the_head_serving_survives_its_restart(launched):
    hosts = launched.hosts
    hosts.run(f"cd; redis-server --bind {OPERATOR} --requirepass pw --save '' --logfile /dev/null --daemonize yes")
    site = f"BATON_REDIS=redis://:pw@{OPERATOR}\nRAY_REDIS_ADDRESS={OPERATOR}:6379\nRAY_REDIS_PASSWORD=pw\n"
    (launched.checkout / "deploy/site.env").write_text(site)
    launched.up()
    assert hosts.run("stat -c %a ~/baton/deploy/site.env", WORKER) == "600\n"
    (survivor,) = (name for name, worker in launched.workers().items() if worker["host"] == "host-11")
    edit = launched.call("/v1/cluster/config", {"decode.inter_token_ms": 7}, method="PATCH", key="BATON_ADMIN_KEY")

    def answerers():
        """A report names the ingress that gave it first. Each node's HAProxy takes a moment to learn or forget one."""
        return {launched.call("/v1/cluster", at=WORKER).get("ingresses", [{}])[0].get("id") for _ in range(10)}

    eventually(lambda: len(answerers() - {None}) == 2)
    hosts.crash(HEAD)
    eventually(lambda: None not in answerers())
    launched.check_an_answer(3, at=WORKER)
    hosts.boot(HEAD)
    hosts.ssh(HEAD, f"{NODE} head --autoscaling-config ray_bootstrap_config.yaml --num-cpus 1")

    def whole():
        launched.check_an_answer(4, at=WORKER)
        return launched.whole()

    eventually(whole, 300)
    assert survivor in launched.workers() and launched.call("/v1/cluster/config")["settings"] == edit["settings"]
    launched.check_an_answer(5)
