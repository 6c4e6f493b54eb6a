"""`baton batch` after a kill, and before a server that fails or changes."""

import json
import signal
import ssl
import subprocess
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from batches import Proxy, chat, chats, proxy_to
from served import eventually, self_signed

from batonserve import BatonError
from batonserve.children import start_module
from batonserve.cluster.cli.credentials import stored_certificate

IN_TURN = "--no-reorder", "--max-concurrency", 1


def error(status, code=None):
    return status, json.dumps({"error": {"message": f"It is {status}.", "code": code}}).encode()


def refused(batch, cause, *flags):
    before = batch.output.read_bytes()
    with pytest.raises(BatonError, match=cause):
        batch.run(*flags)
    assert batch.output.read_bytes() == before


def keep_lines(batch, count):
    batch.output.write_bytes(b"".join(batch.output.read_bytes().splitlines(keepends=True)[:count]))


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGKILL, -9), pytest.param(signal.SIGTERM, 130, marks=pytest.mark.slow)]
)
def test_after_a_kill_it_goes_on_and_gives_the_bytes_of_an_unbroken_run(batch, proxy, stop, status):
    batch.write([*(chat(str(number), f"Question {number}") for number in range(12)), "{"])
    unbroken = batch.anew()
    batch.output.unlink()
    proxy.sent.clear()
    killed = threading.Event()
    proxy.fault = lambda body: body not in proxy.sent[:6] and killed.wait() and Proxy.DROP
    with start_module("batonserve", *batch.words("--max-concurrency", 3), stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: len(proxy.sent) == 9)
            refused(batch, "Another `baton batch` is writing")
        finally:
            process.send_signal(stop)
            said = process.stderr.read()
            killed.set()
    assert process.returncode == status and b"Traceback" not in said
    proxy.fault = lambda _: None
    proxy.sent.clear()
    assert "Resuming: 6 of 13" in batch.run()
    assert batch.output.read_bytes() == unbroken
    assert len(proxy.sent) == 6 + 2  # and two witnesses
    assert sorted(path.name for path in batch.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_torn_last_line_is_done_again(batch):
    batch.write(chats(2))
    unbroken = batch.anew()
    first = unbroken.index(b"\n") + 1
    for torn in unbroken[:5], unbroken[: first + 90], unbroken[:-1], unbroken[: first + 9] + bytes(99):
        batch.output.write_bytes(torn)
        batch.run()
        assert batch.output.read_bytes() == unbroken


def test_mended_and_added_lines_are_all_that_is_run(batch):
    batch.write([chat("a"), chat("b", temperature=-1), "{"])
    batch.run()
    batch.write([chat("new"), chat("a"), chat("b"), chat("c")])
    assert "1 from earlier runs, 3 answered, 0 failed" in batch.run()
    assert batch.output.read_bytes() == batch.anew()


def test_another_input_is_refused(batch):
    batch.write(chats(2))
    batch.run()
    refused(batch, "another --seed", "--seed", 1)
    refused(batch, "has the date 2026-01-31", "--date", "2026-02-01")
    batch.write([chat("chat-0"), chat("chat-1", "Changed")])
    refused(batch, "custom_id 'chat-1', but to another request than line 2")
    batch.write(chats(1))
    refused(batch, "custom_id 'chat-1', and .* has no such request")


def test_a_resume_keeps_the_date_on_which_the_batch_began(batch):
    batch.write(chats(2))
    unbroken = batch.anew()
    keep_lines(batch, 1)
    del batch.flags[-2:]
    batch.run()
    assert batch.output.read_bytes() == unbroken


def test_no_other_file_is_written_over(batch):
    batch.write([chat("a", model="other")])
    with pytest.raises(BatonError, match="Every line has failed"):
        batch.run()
    batch.write(chats(1))
    refused(batch, "the results of another input")
    ours = batch.anew()
    batch.output.write_bytes(ours.replace(b"_v1_", b"_v2_"))
    refused(batch, "has version 2")
    for foreign in b"notes", b"notes\n", ours.replace(b"batch_req_v1_", b"vllm-"), ours + b"notes":
        batch.output.write_bytes(foreign)
        refused(batch, "is not a result of `baton batch`")
    batch.output.unlink()
    batch.output.hardlink_to(batch.source)
    refused(batch, "is the input too")


def test_results_of_other_weights_are_refused(batch):
    batch.write([chat("a"), chat("b")])
    batch.run()
    keep_lines(batch, 1)
    batch.output.write_text(batch.output.read_text().replace('"fp_', '"fp_0'))
    refused(batch, "began with the system_fingerprint fp_0")
    assert "the answers of both" in batch.run("--allow-changes")
    refused(batch, "began with the system_fingerprint fp_0")


def test_another_chat_template_is_refused(batch, start_ingress, checkpoints):
    batch.write(chats(2))
    batch.run()
    keep_lines(batch, 1)
    other = start_ingress(checkpoints.chatty(), chat_template="{{ messages[0].content }}")
    refused(batch, "Line 1 was asked again as a check, and its reply now differs in choices", "--url", other)


def test_weights_that_change_under_a_batch_stop_it(batch, proxy):
    batch.write(chats(3))
    unbroken = batch.anew()
    other = json.dumps(batch.bodies()[1] | {"system_fingerprint": "fp_other"}).encode()
    proxy.sent.clear()
    proxy.fault = lambda _: len(proxy.sent) == 2 and (200, other)
    with pytest.raises(BatonError, match="the server now has fp_other"):
        batch.anew(*IN_TURN)
    assert len(batch.results()) == 1
    assert batch.run() and batch.output.read_bytes() == unbroken


def test_a_server_that_comes_back_with_other_defaults_is_noticed(batch, proxy):
    def restart(body):
        if len(proxy.sent) > 2:
            body["temperature"] = 5
        return len(proxy.sent) == 2 and Proxy.DROP

    batch.write(chats(2))
    proxy.fault = restart
    with pytest.raises(BatonError, match="Line 1 was asked again"):
        batch.run(*IN_TURN)


def test_passing_failures_change_nothing(batch, proxy):
    batch.write(chats(3))
    unbroken = batch.anew()
    faults = [error(429), error(503), Proxy.DROP, (502, b"<html>"), (200, b"<html>"), (500, b"Oops")]
    for choice in {"finish_reason": "abort"}, {"weight_versions": [{"version": "1"}, {"version": "2"}]}:
        faults.append((200, json.dumps(batch.bodies()[0] | {"choices": [choice]}).encode()))
    tries = Counter()

    def fail(body):
        tries[body["seed"]] += 1
        return tries[body["seed"]] <= len(faults) and faults[tries[body["seed"]] - 1]

    proxy.fault = fail
    assert batch.anew() == unbroken and min(tries.values()) > len(faults)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Proxy.DROP, "The server has been failing"),
        (error(503), "The server has been failing"),
        (error(401), "refuses the batch"),
        (error(404, "model_not_found"), "no longer serves 'm'"),
    ],
)
def test_a_lasting_failure_stops_it_and_is_no_lines_result(batch, proxy, fault, cause):
    batch.write(chats(3))
    proxy.fault = lambda _: len(proxy.sent) > 1 and fault
    with pytest.raises(BatonError, match=cause):
        batch.run(*IN_TURN, "--retry-seconds", 0)
    assert [result["error"] for result in batch.results()] == [None]


def test_a_line_that_alone_keeps_failing_is_left_for_the_next_run(batch, proxy, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: sum(body["seed"] != 1 for body in proxy.sent))  # a second for each line
    monkeypatch.setattr("batonserve.cluster.batch.retries.time", clock)
    monkeypatch.setattr("batonserve.cluster.batch.retries._LONGEST_PAUSE_SECONDS", 0.001)
    batch.write([chat("stuck", seed=1), *chats(12)])
    proxy.fault = lambda body: body["seed"] == 1 and error(503)
    with pytest.raises(BatonError, match="kept failing 1 of the lines, which have no result\\. Line 1: It is 503"):
        batch.run("--no-reorder", "--max-concurrency", 2, "--retry-seconds", 4)
    assert [result["error"] for result in batch.results()] == [None] * 12
    proxy.fault = lambda _: None
    assert "12 from earlier runs, 1 answered" in batch.run()


def test_a_line_that_breaks_a_healthy_server_gets_an_error(batch, proxy):
    batch.write([chat("breaks", seed=1), chat("kills", seed=2), chat("good")])
    faults = {1: (500, b"Internal Server Error"), 2: error(422, "request_kills_workers")}
    proxy.fault = lambda body: faults.get(body["seed"])
    batch.run()
    assert [result["response"]["status_code"] for result in batch.results()] == [500, 422, 200]
    faults.clear()
    batch.run()
    assert [result["response"]["status_code"] for result in batch.results()] == [200, 422, 200]


def test_it_trusts_the_certificate_that_the_cluster_has_stored(batch, ingress_url, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    certificate, key = self_signed(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    batch.write(chats(1))
    with proxy_to(ingress_url, tls) as proxy:
        with pytest.raises(BatonError, match="certificate is not trusted"):
            batch.run("--url", proxy.url.replace("http", "https"))
        with stored_certificate(proxy.url, certificate.read_text()):
            assert "1 answered" in batch.run("--url", proxy.url)
