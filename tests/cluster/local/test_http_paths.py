"""Each way by which HTTP reaches an ingress, over TLS. The last test of each ends its cluster."""

import contextlib
import ipaddress
import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from local_clusters import BODY, HAPROXY, PROXY, await_open, ctrl_c, named, serving, systemctl_stop
from served import BATON, ENVIRONMENT, baton, eventually, self_signed
from tiny import alone, engine_for, prompt, record

from batonserve.cluster.local.launcher import check_before_download
from batonserve.settings import make_settings

pytestmark = pytest.mark.slow
OUTSIDE = "127.0.0.2"
"""It stands for an address that other hosts can reach."""
PATHS = {"Direct": ["--host", OUTSIDE], "Serve's proxy": [*PROXY, "--host", OUTSIDE], "HAProxy": HAPROXY}
PROCESSES = {
    "haproxy": "HAProxy",
    "HAProxyManager": "Its manager",
    "ProxyActor": "Serve's proxy",
    "ingress": "An ingress",
}
KILLED = {
    "Direct": ["ray::ServeReplica:baton:ingress"],
    "Serve's proxy": ["ray::ProxyActor"],
    "HAProxy": ["haproxy", "ray::HAProxyManager"],
}


@pytest.fixture(scope="module", params=PATHS)
def served(request, checkpoints, tmp_path_factory):
    """The drain time is longer than the wait for the exit, so the command must notice that all requests have ended."""
    tls = self_signed(tmp_path_factory.mktemp("tls"))
    flags = *PATHS[request.param], "--drain-timeout-seconds", 600
    host = "127.0.0.1" if request.param == "HAProxy" else OUTSIDE
    with serving(checkpoints, *flags, host=host, tls=tls) as served:
        served.path, served.certificate = request.param, tls[0]
        yield served
        served.interrupt()
    check_before_download(make_settings(model="toy", host=host, port=served.port))  # raises if the port is still taken


def reachable_ports(served):
    """Each with its process, as the manual names that."""
    for process in served.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                address = ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:"))
                listens = each.status == psutil.CONN_LISTEN
                if listens and (str(address) == OUTSIDE or not address.is_loopback):
                    title = process.cmdline()[0]
                    names = (name for part, name in PROCESSES.items() if part in title)
                    yield each.laddr.port, next(names, title)


def test_the_manual_lists_the_ports_that_listen_beyond_loopback(served):
    def matches(listed, port):
        numbers = [int(number) for number in re.findall(r"\d+", listed)] or [0, 65535]
        return port == served.port if listed == "`--port`" else numbers[0] <= port <= numbers[-1]

    page = Path(__file__).parents[3].joinpath("docs/security.md").read_text()
    rows = [line.split(" | ")[1:3] for line in page.splitlines() if line.startswith(f"| {served.path} | ")]
    found = set(reachable_ports(served))
    for port, process in found:
        assert any(matches(listed, port) and process == name for listed, name in rows), (port, process)
    for listed, name in rows:
        assert any(matches(listed, port) and process == name for port, process in found), (listed, name)


def test_no_port_gives_an_answer_in_the_clear(served):
    for port, _ in reachable_ports(served):
        with socket.create_connection((served.http.base_url.host, port), 60) as plain:
            plain.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            with contextlib.suppress(ConnectionResetError):
                assert b" 200 " not in plain.makefile("rb").readline(), port


def test_the_commands_trust_their_users_cluster_and_others_only_by_a_certificate(served, tmp_path):
    def as_another_user(**more):
        environment = ENVIRONMENT | {"XDG_STATE_HOME": str(tmp_path)} | more
        return subprocess.run([*BATON, "status", "--url", served.url], env=environment, capture_output=True, text=True)

    assert f"Ready at {served.url}" in served.log
    assert json.loads(baton("status", "--json", "--url", served.url.replace("https", "http")).stdout)["exact"]
    if served.path == "Direct":
        assert "$SSL_CERT_FILE" in as_another_user().stderr
        assert "exact" in as_another_user(SSL_CERT_FILE=str(served.certificate)).stdout


def test_what_listens_is_replaced_when_killed_and_clients_see_only_503_meanwhile(served):
    """The client's last connection lingers, and must not keep the port from its next owner."""

    def is_back():
        with contextlib.suppress(httpx.TransportError):
            statuses.append(served.http.get("/v1/models").status_code)
        return statuses[-20:] == [200] * 20

    for name in KILLED[served.path]:
        statuses = []
        killed = named(served, name)
        killed.kill()
        eventually(lambda: named(served, name) not in (None, killed))  # noqa: B023
        eventually(is_back)
        assert set(statuses) <= {200, 503}
    eventually(lambda: sum(port == served.port for port, _ in reachable_ports(served)) == 1)


def test_open_requests_finish_and_new_ones_are_refused(served, checkpoints):
    requests = [record(prompt(40, seed), 300, seed) for seed in range(4)]
    expected = [[step[:2] for step in answer] for answer in alone(engine_for(checkpoints.get()), requests)]
    assert bool(list(served.folder.glob("*/admin.sock"))) == (served.path == "HAProxy")
    with ThreadPoolExecutor(4) as pool:
        served.worker.suspend()
        answers = [pool.submit(list, served.answer(request, stream=i % 2 == 0)) for i, request in enumerate(requests)]
        try:
            await_open(served, 4)
            (ctrl_c if served.path == "Direct" else systemctl_stop)(served)
            eventually(lambda: all(served.http.get("/health").status_code == 503 for _ in range(20)))
            refusal = served.http.post("/v1/completions", json=BODY)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "shutting_down")
        finally:
            served.worker.resume()
        assert [answer.result() for answer in answers] == expected
        assert served.process.wait(120) == 0
