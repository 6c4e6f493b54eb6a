"""What a reply says, and how it is written."""

import base64
import json
import random

import pytest
import tokenizers
import transformers
from tiny import MARKERS, SMOL, config_for

from batonserve import SamplingParams
from batonserve.engine.sampling.logprobs import pack, prompt_pieces
from batonserve.messages import Output, PromptReport
from batonserve.models.loading.source import find_model
from batonserve.router.api import lazy_json
from batonserve.router.api.openai.replies import CompletionReply
from batonserve.router.api.openai.requests import CompletionRequest
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.detokenizer import Detokenizer, Echo
from batonserve.router.text.postprocessor import Answer
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.thinking import Thinking

THINK, THOUGHT = MARKERS["<think>"], MARKERS["</think>"]


def decoded(document):
    return json.loads(b"".join(lazy_json.encode_parts(document)))


def test_lazy_values_give_the_json_of_plain_ones():
    data = random.Random(0).randbytes(1000)
    for count in (0, 1, 32, 33, 100):
        items = [{"text": f"\0é{index}"} for index in range(count)]
        chunks = [data[start : start + 7] for start in range(0, count * 7, 7)]
        inner = ({"items": lazy_json.lazy_list(items), "file": lazy_json.lazy_base64(chunks)} for _ in range(2))
        plain = {"items": items, "file": base64.b64encode(b"".join(chunks)).decode()}
        assert decoded({"all": lazy_json.lazy_documents(inner), "z": "\0"}) == {"all": [plain, plain], "z": "\0"}


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def folder(request, checkpoints, tmp_path_factory):
    """With a tokenizer that adds a first token: SmolLM2's, or SentencePiece's kind, which also normalises."""
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "bytes":
        core = Tokenizer(find_model(SMOL, dummy=True).folder, 49152, dummy=False).core
        core.add_special_tokens(["<s>"])
    else:
        pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581Helowrdfi", "\u2581H", "\u2581w"]
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        merges = [("\u2581", "H"), ("\u2581", "w")]
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
        core.normalizer = tokenizers.normalizers.NFKC()
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        kinds = tokenizers.decoders
        steps = [kinds.Replace("\u2581", " "), kinds.ByteFallback(), kinds.Fuse(), kinds.Strip(" ", 1)]
        core.decoder = kinds.Sequence(steps)
        core.add_special_tokens(["<s>"])
    first = [("<s>", core.token_to_id("<s>"))]
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=first)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    config = json.loads((checkpoints.get() / "config.json").read_text()) | {"vocab_size": core.get_vocab_size()}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("as_ids", [True, False])
def test_each_offset_points_at_its_token(folder, as_ids, skip):
    preprocessor = Preprocessor(config_for(folder, load_format="dummy"))
    tokenizer, prompt = preprocessor.tokenizer, "Hello 鱻 world"
    body = {"prompt": tokenizer.encode(prompt) if as_ids else prompt, "echo": True, "logprobs": 0}
    request = CompletionRequest.parse(json.dumps(body | {"skip_special_tokens": skip}).encode())
    params = request.params({})
    (job,) = preprocessor.prompts(request.prompts(params), params)
    answer = Answer(tokenizer, job.record)
    outputs = [Output("", token, logprob=-1.0) for token in tokenizer.encode("<s>龘 world")]
    outputs[0].prompt_report = scored(job.record.tokens)
    reply = CompletionReply(request, [answer], tokenizer, "m", (0, 0))
    (choice,) = decoded(reply.whole([answer.extend(outputs)]))["choices"]

    text, logprobs = choice["text"], choice["logprobs"]
    assert text.count("<s>") == (0 if skip else 2 + as_ids) and text.endswith("龘 world")
    assert logprobs["text_offset"][0] == 0 and logprobs["text_offset"] == sorted(logprobs["text_offset"])
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[1:]:
        if "\\x" in token:
            assert text[offset:].lstrip()[0] in "鱻龘"
        elif token != "<s>" or not skip:
            assert text.startswith(token, offset) or (offset, text[0]) == (0, token.lstrip()[0])


def scored(tokens):
    packed = b"".join(pack(Output("", token, logprob=-1.0)) for token in tokens[1:])
    return PromptReport(0, prompt_pieces(packed, b"", len(tokens) - 1))


def test_offsets_follow_the_text_as_it_was_sent_and_not_as_it_was_normalised(folder):
    tokenizer, text = Tokenizer(folder, 0, dummy=False), "\ufb01\ufb01\ufb01 world"
    echo = Echo.of_text(tokenizer, text, add_special_tokens=True)
    spellings = [tokenizer.spell(token) for token in tokenizer.encode(text)]
    (place,) = (index for index, spelling in enumerate(spellings) if spelling.startswith(b" w"))
    assert (echo.text, echo.offsets[place]) == (text, 3)


def test_bytes_that_never_make_a_character_are_not_decoded_again_for_ever(folder):
    tokenizer = Tokenizer(folder, 0, dummy=False)
    stray = next(token for token in range(600) if tokenizer.spell(token) == b"\x80")
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=True)
    texts = [detokenizer.step(stray) for _ in range(1000)]
    assert ("".join(texts) + detokenizer.flush(), max(map(len, texts))) == ("\ufffd" * 1000, 256)


@pytest.mark.parametrize(
    ("parser", "messages", "options", "first"),
    [
        ("qwen3", ["Hi"], {}, "undecided"),
        ("qwen3", ["Hi"], {"enable_thinking": True}, "reasoning"),
        ("deepseek-r1", ["Hi"], {}, "reasoning"),
        ("deepseek-r1", ["Hi"], {"enable_thinking": False}, None),
        ("deepseek-r1", ["Hi", "<think>a</think>b", "And?"], {}, "reasoning"),
        ("deepseek-r1", ["Hi", "<think>So.</think>The answer, as a long text, is"], {}, None),
        ("deepseek-r1", ["Hi", "The answer is"], {}, None),
        ("qwen3", ["Hi", "<think>First, as a long text, let me see"], {}, "reasoning"),
        ("qwen3", ["Hi", "<think>never closed", "And?", "The answer is"], {}, None),
        ("qwen3", ["Hi"], {"prompt_token_ids": [97, THINK, *[98] * 30]}, "reasoning"),
        ("deepseek-r1", ["Hi"], {"prompt_token_ids": [THINK, THOUGHT, *[98] * 30]}, None),
        ("deepseek-r1", ["Hi"], {"prompt_token_ids": [THOUGHT, MARKERS["<|end|>"], 98]}, "reasoning"),
    ],
)
def test_the_parser_starts_where_the_prompt_leaves_it(checkpoints, parser, messages, options, first):
    preprocessor = Preprocessor(config_for(checkpoints.chatty(), reasoning_parser=parser))
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(messages)]
    chat = Conversation.check({"messages": turns, "continue_final_message": len(turns) % 2 == 0} | options)
    job = preprocessor.chat(chat, SamplingParams())
    assert job.record.thinking == (first and Thinking((THINK,), (THOUGHT,), first))
    if first == "reasoning":  # a line break is dropped only where the reasoning begins
        delta = Answer(preprocessor.tokenizer, job.record, job.markup).extend([Output("", 10), Output("", 97)])
        assert delta.reasoning == ("\na" if len(turns) % 2 == 0 else "a")
