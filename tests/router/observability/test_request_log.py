import json
from types import SimpleNamespace

from batonserve import SamplingParams
from batonserve.messages import Adapter, Image, PromptReport, Record
from batonserve.router.observability.latency import Timeline
from batonserve.router.observability.request_log import RequestLog


def test_prompts_share_ids_only_where_they_could_share_kv(tmp_path):
    log, images = RequestLog(str(path := tmp_path / "log"), b"secret"), [Image(b"", d, 600, 700) for d in (b"a", b"b")]
    for own in ({}, {}, {"adapter": Adapter("", "a")}, {"images": images[:1]}, {"images": images[1:]}):
        record = Record([7] * 1024, 1024, SamplingParams(), **own)
        log(Timeline(SimpleNamespace(record=record, length=1, prompt_report=PromptReport(0, [])), {})).result()
    plain, again, adapted, *seeing = (json.loads(line)["hash_ids"] for line in path.read_text().splitlines())
    assert plain == again and not set(plain) & set(adapted)
    assert len({ids[0] for ids in (plain, *seeing)}) == 1 and len({ids[1] for ids in (plain, *seeing)}) == 3
