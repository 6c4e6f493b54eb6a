"""Who may call what, and what the logs keep."""

import re
import stat
from pathlib import Path

import openai
import pytest
from served import baton, eventually


def test_the_api_key_guards_all_but_health(featured):
    with pytest.raises(openai.AuthenticationError):
        featured.client.with_options(api_key="a keY").models.list()
    for path, status in {"/v1/cluster": 401, "/tokenize": 401, "/health": 200, "/ping": 200, "/version": 200}.items():
        assert featured.http.get(path, headers={"authorization": ""}).status_code == status
    assert "--api-key" in baton("status", "--url", featured.url, "--api-key", "wrong").stderr
    assert "decode" in baton("status", "--url", featured.url, "--api-key", featured.client.api_key).stdout


def test_only_the_admin_key_changes_the_cluster_and_the_command_line_finds_it(featured):
    worker = eventually(lambda: featured.workers("prefill"))[0]["id"]
    admin = featured.admin_headers
    assert stat.S_IMODE(featured.admin_key_file.stat().st_mode) == 0o600
    for method in ("POST", "DELETE"):
        refusal = featured.http.request(method, f"/v1/cluster/workers/{worker}/drain")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, "invalid_admin_key")
    assert featured.http.post("/v1/completions", json={"prompt": "a"}, headers=admin).status_code == 401
    as_anthropics = {"authorization": "", "x-api-key": featured.client.api_key}
    assert featured.http.get("/v1/models", headers=as_anthropics).status_code == 200
    assert featured.http.post(f"/v1/cluster/workers/{worker}/drain", headers=as_anthropics).status_code == 401
    assert featured.http.post("/v1/cluster/workers/<nobody>/drain", headers=admin).status_code == 404

    assert "needs the admin key" in baton("drain", worker, "--url", featured.url, "--admin-key", "a key").stderr
    assert "No admin key is stored" in baton("drain", worker, "--url", f"http://127.0.0.1:{featured.port}").stderr
    assert baton("drain", worker, "--url", featured.url).stdout == f"{worker} is drained.\n"
    assert re.search(f"{worker} +prefill +drained", baton("status", "--url", featured.url).stdout)
    assert featured.http.delete(f"/v1/cluster/workers/{worker}/drain", headers=admin).json()["state"] == "ready"
    assert eventually(lambda: featured.workers("prefill")[0]["state"] == "ready")


def test_prompts_and_keys_stay_out_of_every_log(featured):
    private = "zanzibar" * 6
    extras = [{}, {"guided_regex": f"({private}"}, {"guided_choice": [private]}, {"stop": 5}, {"model": private}]
    replies = [featured.http.post("/v1/completions", json={"prompt": private} | extra) for extra in extras]
    assert [reply.status_code for reply in replies] == [200, 400, 200, 400, 404]
    featured.http.post("/v1/completions", content=private, headers={"authorization": f"Bearer {private}"})
    message = {"max_tokens": 1, "messages": [{"role": "user", "content": private}]}
    for extra, status in (({}, 200), ({"tools": [{"type": private}]}, 400)):
        reply = featured.http.post("/v1/messages", json=message | extra, headers={"x-api-key": private})
        assert reply.status_code == status
    folder = Path(re.search(r"logs in (\S+)", featured.log)[1])
    logs = {path: path.read_text(errors="replace") for path in folder.glob("session_2*/logs/**/*") if path.is_file()}
    assert len(logs) > 10 and len(featured.log_files()) >= 5
    logs |= {path: path.read_text() for path in featured.log_files()}
    for secret in ("zanzibar", featured.client.api_key, featured.admin_key_file.read_text().strip()):
        assert [name for name, text in {"terminal": featured.log, **logs}.items() if secret in text] == []
