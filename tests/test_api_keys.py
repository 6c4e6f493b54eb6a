"""The file of API keys, and the limits of one key."""

import pytest

from batonserve.api_keys import ApiKey, parse_keys
from batonserve.errors import BatonError, RequestError
from batonserve.router.registry.ingress_report import Usage
from batonserve.router.tenant import Tenant
from batonserve.settings import make_settings

SECRET = "hunter2hunter2hunter2"
SETTINGS = make_settings(model="m", api_keys_file="/keys.yaml", api_key="f" * 16, admin_key="a" * 16)
FILE = f"""version: 1
keys:
  - name: research
    key: {SECRET}
    weight: 2
    tokens_per_minute: 100000
  - name: 007
    key: 0000000000000017
"""


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "  \r\n\r\n").encode(),
        FILE.replace("version: 1", "# Ours").replace("tokens_per_minute: 100000", "Tokens-Per-Minute: 100k").encode(),
        FILE.replace("100000", "100,000\n    max_concurrency:").encode(),
    ],
)
def test_a_file_as_people_save_it(saved):
    assert parse_keys(saved, SETTINGS) == [
        ApiKey(name="research", key=SECRET, weight=2, tokens_per_minute="100000"),
        ApiKey(name="007", key="0000000000000017"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: expected lines"),
        (SECRET, "line 1: expected lines"),
        ("keys:", "must be a list"),
        (FILE.replace("version: 1", "version: 2"), "only version 1"),
        (FILE.replace("  - name: 007", "    name: 007"), "line 7: name is set twice"),
        (FILE.replace("key: hunter", "key: [hunter"), "not YAML"),
        (FILE.replace("key: hunter", "key: *hunter"), "not YAML"),
        (FILE.replace("key: hunter2", "hunter2: "), "line 4: expected lines"),
        (FILE.replace("weight: 2", "weight: nan"), "line 3: weight"),
        (FILE.replace("100000", "0"), "tokens_per_minute"),
        (FILE.replace("007\n", "research\n"), "line 7: another key has this name"),
        (FILE.replace("007\n", "key-1\n"), "another key has this name"),
        (FILE.replace("007\n", '"a\\nb"\n'), "line 7: name"),
        (FILE.replace("0000000000000017", SECRET), "also another"),
        (FILE.replace("0000000000000017", "a" * 16), "admin key"),
        (FILE.replace("0000000000000017", "hunter2"), "at least 16"),
        ("[" * 5000, "not YAML"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_mistake_is_named_and_no_key_is_shown(text, cause):
    with pytest.raises(BatonError, match=cause) as caught:
        parse_keys(text.encode(), SETTINGS)
    assert "hunter" not in str(caught.value) and "/keys.yaml" in str(caught.value)


def wait(tenant, now):
    try:
        return tenant.check_request(now)
    except RequestError as refusal:
        assert refusal.status == 429
        return refusal.retry_after


def test_a_limit_counts_all_ingresses_but_not_what_one_did_before_it_was_known():
    tenant = Tenant(ApiKey(name="a", key=SECRET, requests_per_minute="6", tokens_per_minute="600"))
    tenant.hear({"old": Usage(requests=10**6, prompt_tokens=10**9)}, [], 0)
    tenant.usage.requests += 3
    assert wait(tenant, 0) is None
    tenant.hear({"old": Usage(requests=10**6 + 3, prompt_tokens=10**9)}, ["old"], 0)
    assert [wait(tenant, now) for now in (0, 9.5, 10)] == [10, 1, None]
    tenant.usage.generated_tokens += 899
    assert [wait(tenant, now) for now in (10, 39, 40)] == [30, 1, None] and tenant.usage.refused == 4
