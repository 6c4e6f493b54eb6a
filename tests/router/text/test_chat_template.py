"""What reaches a chat template: history, documents and the date."""

import datetime
import time

import pytest
from chats import Chats, message

from batonserve.errors import RequestError

QUESTION = message("user", "Hi")
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Chats.make(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_reaches_a_template_under_any_name(read, tmp_path):
    chats = Chats.make(tmp_path, "{{ messages[0]." + read + " }}")
    for sent in (["reasoning"], ["reasoning_content"], ["thinking"], ["reasoning", "reasoning_content"]):
        assert chats.text([message("assistant", "So", **dict.fromkeys(sent, "Hm"))]) == "Hm"


def test_a_reply_is_taken_back_as_it_came(qwen):
    calls = [CALL | {"index": index} for index in range(200)]
    reply = message("assistant", None, reasoning="Hm", tool_calls=calls, refusal=None, audio=None, annotations=[])
    theirs = message("assistant", "", reasoning_content="Hm", tool_calls=calls)
    result = message("tool", "1", tool_call_id="call_1")
    assert qwen.tokens([QUESTION, reply, result]) == qwen.their_tokens([QUESTION, theirs, result])
    assert "<think>\nHm\n</think>" in qwen.text([QUESTION, reply, result])


def test_arguments_cannot_hide_millions_of_values(qwen):
    call = {"function": {"name": "f", "arguments": f"[{'[],' * 1000}0]"}}
    with pytest.raises(RequestError, match="more than 262144 brackets and commas"):
        qwen.tokens([QUESTION, message("assistant", "", tool_calls=[call] * 200)])


def test_a_legacy_call_and_a_refusal_are_in_the_prompt(qwen):
    def tokens(content, **fields):
        return qwen.tokens([QUESTION, message("assistant", content, **fields), QUESTION])

    assert tokens(None, function_call=CALL["function"]) == tokens(None, tool_calls=[CALL]) != tokens(None)
    assert tokens(None, function_call=CALL["function"], tool_calls=[CALL]) == tokens(None, tool_calls=[CALL])
    assert tokens(None, refusal="No.") == tokens("No.", prefix=False)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"audio": {"id": "a"}}, "audio is not supported"),
        ({"prefix": True}, "Set continue_final_message"),
        ({"partial": True}, "Set continue_final_message"),
        ({"images": ["AAAA"]}, "images is not supported"),
        ({"tools": [{}]}, "Set tools in the request"),
        ({"reasoning": "a", "reasoning_content": "b"}, "name one field, and differ"),
    ],
)
def test_other_fields_that_would_change_the_prompt_are_refused(qwen, fields, complaint):
    with pytest.raises(RequestError, match=f"messages.1: .*{complaint}"):
        qwen.tokens([QUESTION, message("assistant", "So", **fields)])


def test_documents_reach_the_template_or_are_refused(qwen, tmp_path):
    documents = [{"title": "Moon", "text": "It is round."}]
    chats = Chats.make(tmp_path, "{{ documents[0].title }}: {{ documents[0].text }} {{ messages[0].content }}")
    assert chats.text([QUESTION], documents=documents) == "Moon: It is round. Hi"
    assert qwen.tokens([QUESTION], documents=[]) == qwen.tokens([QUESTION])
    for model, fields in [
        (qwen, {"documents": documents}),
        (qwen, {"chat_template_kwargs": {"documents": documents}}),
        (chats, {"documents": documents, "disable_chat_template": True}),
        (chats, {"documents": documents, "prompt_token_ids": [1]}),
    ]:
        with pytest.raises(RequestError, match="documents") as error:
            model.tokens([QUESTION], **fields)
        assert (error.value.status, error.value.param) == (400, "documents")


def test_now_is_the_same_in_every_time_zone(tmp_path):
    chats = Chats.make(tmp_path, "{{ strftime_now('%Y-%m-%dT%H:%M:%S.%f%z') }}")
    try:
        for zone in ("EAST-14", "WEST+12"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TZ", zone)
                time.tzset()
                before = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
                printed = datetime.datetime.fromisoformat(chats.text([QUESTION]))
                assert before <= printed <= datetime.datetime.now(datetime.UTC) and not printed.utcoffset()
    finally:
        time.tzset()


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("llama3_1", "03 Feb 2031"),
        ("llama3_2", "03 Feb 2031"),
        ("gptoss", "2031-02-03"),
        ("muse_glimmer", "2031-02-03"),
    ],
)
def test_a_request_fixes_the_date(name, printed, tmp_path):
    assert printed in Chats.make(tmp_path, name).text([QUESTION], chat_template_date="2031-02-03")


def test_a_fixed_date_is_formatted_as_by_strftime(tmp_path):
    form = "%A, %B %-d, %Y at %I:%M %p %z, 100%% %%d"
    chats = Chats.make(tmp_path, "\n{{ strftime_now('" + form + "') }} {{ strftime_now('%d') | int + 1 }}")
    date = "2031-02-03T21:05:00+01:00"
    assert chats.text([QUESTION], chat_template_date=date) == "\nMonday, February 3, 2031 at 09:05 PM +0100, 100% %d 4"
    with pytest.raises(RequestError, match="chat_template_date: Input should be a date in ISO 8601"):
        chats.text([QUESTION], chat_template_date="tomorrow")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ raise_exception('No <think> here') }}", "No <think> here"),
        ("{{ 'open", "refuses"),
        ("", "no chat template"),
    ],
)
def test_a_templates_fault_is_the_chats_and_spares_plain_prompts(template, complaint, tmp_path):
    chats = Chats.make(tmp_path, template)
    assert chats.encoder.text("a", "prompt", False) == [ord("a")]
    with pytest.raises(RequestError, match=complaint):
        chats.tokens([QUESTION])
