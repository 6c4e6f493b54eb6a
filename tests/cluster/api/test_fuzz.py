"""Seeded schemathesis runs against the cluster's own OpenAPI page."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from served import eventually

# Left to itself, it seldom hits the model's name or a valid prompt, and so never gets past those checks.
_HOOKS = """
import schemathesis

CHAT = {"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, {"max_tokens": 9, "max_length": 9}
OTHERS = {"/v1/responses": ({"input": "a"}, {"max_output_tokens": 16}), "/v1/embeddings": ({"input": "a"}, {})}

@schemathesis.hook
def map_body(context, body):
    if isinstance(body, dict) and len(body) % 4:
        kept = dict(list(body.items())[:4])
        valid, short = OTHERS.get(context.operation.path, CHAT)
        return valid | kept | short | {"model": None}
    return body
"""
_KOBOLD = "^/api/(?!.*stream$)"  # Its stream takes the body of /api/v1/generate.
_OTHER_DIALECTS = "^/v1/(messages|responses|embeddings|rerank)"
_THE_REST = "^/(?!api/|v1/(messages|responses|embeddings)|.*rerank$)"


@pytest.mark.parametrize(
    ("phase", "routes", "paths"),
    [
        ("fuzzing", _THE_REST, ["/v1/completions", "/v1/chat/completions"]),
        pytest.param("fuzzing", _KOBOLD, ["/api/v1/generate"], marks=pytest.mark.slow),
        pytest.param(
            "fuzzing",
            _OTHER_DIALECTS,
            ["/v1/messages", "/v1/messages/count_tokens", "/v1/responses"],
            marks=pytest.mark.slow,
        ),
        pytest.param("coverage,fuzzing", "^/v1/completions$", ["/v1/completions"], marks=pytest.mark.slow),
    ],
    ids=["the rest", "kobold", "other dialects", "coverage"],
)
def test_no_request_gets_a_server_error(featured, tmp_path, monkeypatch, phase, routes, paths):
    """Coverage tries the bounds of every field, which would take minutes on all routes."""
    (tmp_path / "hooks.py").write_text(_HOOKS)
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", "hooks")
    workers = {worker["id"] for worker in featured.workers()}
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{featured.url}/openapi.json", "--seed", 1]
    command += [
        "--max-examples",
        40,
        "--header",
        f"Authorization: Bearer {featured.client.api_key}",
    ]
    command += ["--checks", "not_a_server_error,response_schema_conformance", "--request-timeout", 120]
    command += ["--phases", phase, "--suppress-health-check", "all"]
    command += ["--include-path-regex", routes, "--report-har-path", "traffic.har"]
    run = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    traffic = json.loads((tmp_path / "traffic.har").read_text())["log"]["entries"]
    answers = Counter((urlsplit(entry["request"]["url"]).path, entry["response"]["status"]) for entry in traffic)
    for path in paths:  # or the run has shown nothing
        assert min(answers[path, 200], answers[path, 400]) >= 2, answers
    assert eventually(featured.clean) and workers <= {worker["id"] for worker in featured.workers()}
    assert "Traceback" not in featured.log
