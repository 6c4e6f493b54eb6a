"""Images at the ingress. Remote ones come from a server that the tests start on the loopback."""

import asyncio
import base64
import contextlib
import hashlib
import http.server
import io
import shutil
import ssl
import subprocess
import sys
import threading

import httpx
import pytest
from chats import TEMPLATES
from http_ingress import app_alone
from PIL import Image
from served import ENVIRONMENT, self_signed
from tiny import config_for
from vision_models import (
    ERNIE_MARKERS,
    GEMMA_MARKERS,
    IMAGE_TOKEN,
    MODELS,
    QWEN_MARKERS,
    ernie_vl,
    gemma3,
    image_part,
    opened,
    picture,
    smolvlm,
    their_pixels,
    their_processor,
)

from batonserve.errors import BatonError, RequestError
from batonserve.models.loading.source import find_model
from batonserve.router.text import image_downloads, images
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.router.text.tokenizer import stand_in
from batonserve.sampling_params import SamplingParams

WIDE, TALL = picture(0, 150, 40), picture(1, 60, 100, "JPEG")
_GEMMA_CLASSES = "Gemma3ForConditionalGeneration", "Gemma3ForCausalLM"
LIMITS = {"max_images": 3, "max_image_bytes": 50_000, "max_image_pixels": 100_000}


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        kind, _, rest = self.path[1:].partition("/")
        status, headers, body = {
            "wide": (200, {}, WIDE),
            "tall": (200, {"content-length": len(TALL)}, TALL),
            "to": (302, {"location": rest.replace("SLASH", "/"), "set-cookie": "a=b"}, b""),
            "loop": (307, {"location": "/loop"}, b""),
            "large": (200, {}, bytes(50_001)),
            "announced": (200, {"content-length": 10**9}, b""),
            "short": (200, {"content-length": len(WIDE)}, WIDE[:100]),
            "page": (200, {}, b"<html>"),
            "slow": (200, {}, b""),
        }.get(kind, (404, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        while kind == "slow" and not self.server.over.wait(0.02):
            self.wfile.write(b"\0")

    def log_message(self, *_):
        pass


def serve(tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.seen, server.over, server.handle_error = [], threading.Event(), lambda *_: None
        server.socket.listen(64)
        server.name = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


host, unlisted = (pytest.fixture(serve, scope="module", name=name) for name in ("host", "unlisted"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture(scope="module")
def smol(root, host):
    return Preprocessor(config_for(smolvlm(root), allowed_media_domains=host.name, **LIMITS))


@pytest.fixture(scope="module")
def ernie(root):
    return Preprocessor(config_for(ernie_vl(root), max_model_len=128))


def text_part(text):
    return {"type": "text", "text": text}


def chat(*parts, **options):
    return Conversation.check({"messages": [{"role": "user", "content": list(parts)}]} | options)


def record(preprocessor, conversation, **params):
    return preprocessor.chat(conversation, SamplingParams(**params)).record


def refused(preprocessor, conversation, message):
    with pytest.raises(RequestError, match=message) as error:
        record(preprocessor, conversation)
    assert error.value.status == 400


def assert_tokens_are_the_processors(folder, preprocessor):
    processor = their_processor(folder)
    for files in ([], [WIDE], [TALL, WIDE]):
        turns = {"system": [text_part("Be brief.")], "user": [text_part("Hi")], "assistant": [text_part("Yes?")]}
        last = [part for file in files for part in (text_part("And "), text_part(" now"), image_part(file))]
        last.append(text_part("\nso?"))
        ours = [{"role": role, "content": parts} for role, parts in [*turns.items(), ("user", last)]]
        theirs = [m | {"content": [p if "text" in p else {"type": "image"} for p in m["content"]]} for m in ours]
        text = processor.apply_chat_template(theirs, add_generation_prompt=True)
        ours[0]["content"] = "Be brief."
        found = preprocessor.encoder.chat(Conversation.check({"messages": ours}))[0]
        assert found == processor(text=text, images=opened(files) or None)["input_ids"][0]


def with_template(root, kind, template, tmp_path):
    """A published template, with its markup in the tokenizer already or left as text."""
    folder = shutil.copytree(MODELS[kind](root), tmp_path / "model")
    shutil.copy(TEMPLATES[template], folder / "chat_template.jinja")
    return folder


def test_smolvlm_has_its_processors_tokens(root, smol):
    assert_tokens_are_the_processors(smolvlm(root), smol)


@pytest.mark.parametrize(
    ("kind", "template"),
    [("qwen3-vl", "qwen3_vl"), ("qwen3.5", "qwen3_5_think"), ("qwen3.5", "qwen3_6"), ("gemma3", "gemma3")],
)
def test_a_published_template_gives_the_processors_tokens(root, tmp_path, kind, template):
    folder = with_template(root, kind, template, tmp_path)
    assert_tokens_are_the_processors(folder, Preprocessor(config_for(folder)))


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen3_5_think", "qwen3_6"])
def test_a_tower_changes_no_token_of_qwens_chats_with_tools(root, tmp_path, template):
    folder = with_template(root, "qwen3.5", template, tmp_path)
    call = {"id": "1", "function": {"name": "look", "arguments": '{"at": "it"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "A cat", "tool_call_id": "1"},
        {"role": "assistant", "content": "A cat."},
        {"role": "user", "content": ""},
    ]
    conversation = Conversation.check({"messages": messages, "tools": [{"function": {"name": "look"}}]})
    blind = config_for(folder, hf_overrides={"architectures": ["Qwen3_5ForCausalLM"]})
    assert Preprocessor(config_for(folder)).encoder.chat(conversation) == Preprocessor(blind).encoder.chat(conversation)


def test_gemma_writes_a_chat_without_images_as_its_text_model_does(root):
    conversation = chat(text_part("One"), text_part("Two <start_of_image>"))
    seeing, blind = (config_for(gemma3(root), hf_overrides={"architectures": [name]}) for name in _GEMMA_CLASSES)
    assert seeing.source.config.vision and not blind.source.config.vision
    assert Preprocessor(seeing).encoder.chat(conversation) == Preprocessor(blind).encoder.chat(conversation)


def test_gemmas_template_drops_no_part_of_a_system_message(root, tmp_path):
    """It reads only the first."""
    preprocessor = Preprocessor(config_for(with_template(root, "gemma3", "gemma3", tmp_path)))
    system = {"role": "system", "content": [text_part("One "), text_part("two")]}
    conversation = Conversation.check({"messages": [system, {"role": "user", "content": [image_part(WIDE)]}]})
    assert "One two" in preprocessor.tokenizer.decode(record(preprocessor, conversation).tokens)


def test_qwen_without_its_processors_settings_serves_only_text(root, tmp_path):
    folder = shutil.copytree(MODELS["qwen3-vl"](root), tmp_path / "model", ignore=shutil.ignore_patterns("*processor*"))
    preprocessor = Preprocessor(config_for(folder))
    refused(preprocessor, chat(image_part(WIDE)), "no preprocessor_config.json")
    raw = chat(text_part("One "), text_part("two"), disable_chat_template=True)
    assert preprocessor.tokenizer.decode(record(preprocessor, raw).tokens) == "One two"


def test_what_gemmas_images_cannot_have_is_refused(root, tmp_path):
    with pytest.raises(RequestError, match="prompt_logprobs cannot be used"):
        record(Preprocessor(config_for(gemma3(root))), chat(image_part(WIDE)), prompt_logprobs=0)
    folder = shutil.copytree(gemma3(root), tmp_path / "panning")
    (folder / "preprocessor_config.json").write_text('{"do_pan_and_scan": true}')
    panning = Preprocessor(config_for(folder))
    refused(panning, chat(image_part(WIDE)), "do_pan_and_scan")
    assert record(panning, chat(text_part("Hi")), prompt_logprobs=0).tokens


def test_a_tokenizer_without_the_image_token_serves_only_text(root, tmp_path):
    folder = shutil.copytree(gemma3(root), tmp_path / "model", ignore=shutil.ignore_patterns("*token*", "*.jinja"))
    dummy = Preprocessor(config_for(folder, load_format="dummy"))
    refused(dummy, chat(image_part(WIDE)), "lacks the model's image token")
    stand_in(300).save_pretrained(folder)
    with pytest.raises(BatonError, match=r"lacks the model's image token.*--language-model-only"):
        Preprocessor(config_for(folder))
    for preprocessor in dummy, Preprocessor(config_for(folder, max_images=0)):
        assert preprocessor.tokenizer.decode(record(preprocessor, chat(text_part("Hi"))).tokens).startswith("user: Hi")


@pytest.mark.slow
def test_the_published_smolvlm_has_its_processors_tokens():
    folder = find_model("HuggingFaceTB/SmolVLM-256M-Instruct", dummy=False).folder
    preprocessor = Preprocessor(config_for(folder, max_model_len=4096))
    assert_tokens_are_the_processors(folder, preprocessor)
    for spelling in ("<image>", "<end_of_utterance>", "<global-img>", "<row_1_col_1>", "<|im_start|>"):
        assert_text_cannot_pose_as_an_image(preprocessor, spelling)


def test_a_record_says_where_each_image_is(smol):
    found = record(smol, chat(image_part(WIDE), text_part("or"), image_part(TALL), image_part(WIDE)))
    assert [image.file for image in found.images] == [WIDE, TALL, WIDE]
    spans = [found.tokens[image.start : image.stop] for image in found.images]
    assert [span.count(IMAGE_TOKEN) for span in spans] == [16, 28, 16] and found.tokens.count(IMAGE_TOKEN) == 60
    assert all(span[0] == span[-1] == IMAGE_TOKEN for span in spans)
    assert all((image.digest, image.grid) == (hashlib.sha256(image.file).digest(), (0, 0)) for image in found.images)


def test_ernie_has_its_processors_grids(root, ernie):
    exif = Image.Exif()
    exif[274] = 8  # on its side
    files = [WIDE, picture(2, 170, 60, "JPEG", exif=exif)]
    found = record(ernie, chat(*map(image_part, files), text_part("Hm")))
    grids = (their_pixels(ernie_vl(root), files)["image_grid_thw"][:, 1:] // 2).tolist()
    assert [list(image.grid) for image in found.images] == grids == [[1, 5], [6, 2]]
    assert [(image.start, image.stop) for image in found.images] == [(7, 12), (14, 26)]
    start, end, token = ERNIE_MARKERS[3:]
    assert (
        ernie.tokenizer.decode(found.tokens) == f"user: {start}{token * 5}{end}{start}{token * 12}{end}Hm\nassistant:"
    )


def test_truncation_keeps_an_image_whole_or_drops_it(smol):
    conversation = chat(image_part(WIDE), text_part("or"), image_part(TALL))
    whole, counts = record(smol, conversation), set()
    for kept in range(1, len(whole.tokens) + 2):
        found = record(smol, conversation, truncate_prompt_tokens=kept)
        cut = len(whole.tokens) - len(found.tokens)
        fitting = [image for image in whole.images if image.start >= len(whole.tokens) - kept]
        assert len(found.tokens) <= kept and found.tokens == whole.tokens[cut:]
        assert [(i.file, i.start + cut, i.stop + cut) for i in found.images] == [
            (i.file, i.start, i.stop) for i in fitting
        ]
        counts.add(found.tokens.count(IMAGE_TOKEN))
    assert counts == {0, 28, 44}


def test_tools_are_spelled_out_around_images(smol):
    messages = [{"role": "user", "content": "Look"}, {"role": "tool", "content": [image_part(WIDE)]}]
    found = record(smol, Conversation.check({"messages": messages, "tools": [{"function": {"name": "look"}}]}))
    before = smol.tokenizer.decode(found.tokens[: found.images[0].start], skip_special_tokens=True)
    assert '"look"' in before and before.endswith("<tool_response>\n")


def assert_text_cannot_pose_as_an_image(preprocessor, spelling):
    def control_tokens(text):
        parts = text_part(text[:4]), text_part(text[4:]), image_part(WIDE), text_part(text)
        tokens, (image,) = preprocessor.encoder.chat(
            chat(*parts, tools=[{"function": {"name": "a", "description": text}}])
        )
        assert preprocessor.tokenizer.decode([token for token in tokens if token not in added]).count(text) == 3
        return [token for token in tokens if token in added], tokens[image.start : image.stop]

    added = preprocessor.tokenizer.core.get_added_tokens_decoder()
    assert control_tokens(spelling) == control_tokens("harmless")
    tokens, found = preprocessor.encoder.chat(chat(text_part(spelling)))
    assert spelling in preprocessor.tokenizer.decode(tokens, skip_special_tokens=True) and not found


def test_text_cannot_pose_as_an_image(root, smol, ernie):
    for kind, markers in ("qwen3-vl", QWEN_MARKERS), ("gemma3", GEMMA_MARKERS):
        preprocessor = Preprocessor(config_for(MODELS[kind](root)))
        for spelling in markers:
            assert_text_cannot_pose_as_an_image(preprocessor, spelling)
    for spelling in ("<image>", "<fake_token_around_image>", "<row_1_col_1>"):
        assert_text_cannot_pose_as_an_image(smol, spelling)
    for spelling in ("<|image@placeholder|>", *ERNIE_MARKERS):
        assert_text_cannot_pose_as_an_image(ernie, spelling)


def test_a_template_may_write_the_image_token_by_its_alias(root, ernie, tmp_path):
    folder = shutil.copytree(ernie_vl(root), tmp_path / "aliased")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|IMAGE_PLACEHOLDER|>", "<|image@placeholder|>"))
    conversation = chat(image_part(WIDE), text_part("<|image@placeholder|>"))
    assert Preprocessor(config_for(folder)).encoder.chat(conversation) == ernie.encoder.chat(conversation)


def test_options_that_would_change_an_image_are_refused(smol):
    def detailed(detail):
        return chat({"type": "image_url", "image_url": image_part(WIDE)["image_url"] | {"detail": detail}})

    for detail in ("auto", "high"):
        assert smol.encoder.chat(detailed(detail)) == smol.encoder.chat(chat(image_part(WIDE), mm_processor_kwargs={}))
    refused(smol, detailed("low"), "Image 1 has the detail 'low'")
    for field in ("mm_processor_kwargs", "media_io_kwargs"):
        options = {field: {"do_image_splitting": False}}
        refused(smol, chat(image_part(WIDE), **options), f"{field} is not supported")
        assert smol.encoder.chat(chat(text_part("Hi"), **options)) == smol.encoder.chat(chat(text_part("Hi")))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_is_taken_whole_and_refused_cut_short(smol, format):
    file = picture(0, 50, 50, format)
    assert record(smol, chat(image_part(file))).images[0].file == file
    for length in (0, 10, 40, len(file) // 2, len(file) - 40):
        refused(smol, chat(image_part(WIDE), image_part(file[:length])), "Image 2 .*broken")


def test_base64_may_be_wrapped_escaped_or_unpadded(smol):
    wrapped = base64.encodebytes(file := WIDE + bytes(-len(WIDE) % 3 + 1)).decode()
    for data in (wrapped, wrapped.replace("+", "%2B").replace("=", "%3D"), wrapped.replace("=", "")):
        assert record(smol, chat(image_part(f"DATA:;base64,{data}"))).images[0].file == file


def test_bad_images_are_refused_with_the_cause(smol, ernie, checkpoints, monkeypatch):
    Image.new("1", (400, 251)).save(vast := io.BytesIO(), "PNG")
    for file, message in [
        (picture(0, 20, 20, "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (picture(0, 201, 1), "201 x 1 pixels: one side is over 200 times"),
        (vast.getvalue(), "400 x 251 pixels, and --max-image-pixels is 100000"),
        (WIDE + bytes(50_000), "--max-image-bytes, which is 50000"),
        (TALL + b"\xff\xda" * 500, "more than 500 scans"),
        ("data:image/png;base64,a*b=", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png,abc", "without ';base64,'"),
    ]:
        refused(smol, chat(image_part(file)), message)
    refused(smol, chat(*[image_part(WIDE)] * 4), "4 images, and --max-images is 3")
    refused(smol, chat(image_part(WIDE), prompt_token_ids=[1]), "prompt_token_ids cannot be used with images")
    refused(smol, chat(image_part(WIDE), disable_chat_template=True), "disable_chat_template cannot be used")
    refused(ernie, chat(*[image_part(picture(0, 224, 224))] * 2), "must leave room for an answer")
    refused(Preprocessor(config_for(checkpoints.get())), chat(image_part(WIDE)), "takes no images")
    with pytest.raises(RequestError, match="once for each of 128 answers"):
        record(ernie, chat(image_part(WIDE + bytes(2**20))), n=128)
    monkeypatch.setattr(images, "MAX_TOTAL_BYTES", 2 * len(WIDE))
    refused(smol, chat(*[image_part(WIDE)] * 3), "bytes in all")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image_url"}, "content.0.image_url: Field required"),
        ({"type": "image_url", "image_url": {"url": 1}}, "content.0.image_url.url: Input should be a valid string"),
        ({"type": "video_url"}, "content.0: A part's type should be 'text' or 'image_url'. Video and audio are not"),
        (5, "content.0: A part's type"),
    ],
)
def test_a_malformed_part_is_named(part, message):
    with pytest.raises(RequestError, match=message):
        chat(part)


def test_listed_hosts_are_fetched_from_without_proxies_or_credentials(smol, host, unlisted, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://{unlisted.name}")
    monkeypatch.setenv("no_proxy", "")
    conversation = chat(*map(image_part, [f"http://{host.name}/to/SLASHwide", WIDE, f"http://{host.name}/tall"]))
    host.seen.clear()
    asyncio.run(smol.images.fetch(conversation))
    assert record(smol, conversation, seed=0) == record(smol, chat(*map(image_part, [WIDE, WIDE, TALL])), seed=0)
    assert len(host.seen) == 3 and not unlisted.seen
    assert not any(name in headers for _, headers in host.seen for name in ("authorization", "cookie"))


def test_https_needs_a_certificate_that_the_system_trusts(tmp_path):
    certificate, key = self_signed(tmp_path)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with contextlib.contextmanager(serve)(tls) as host:
        arguments = {0: f"https://{host.name}/tall"}, [host.name]
        with pytest.raises(RequestError, match="Certificate"):
            asyncio.run(image_downloads.download(*arguments, max))
        # aiohttp reads the trusted certificates when it is imported.
        program = f"import asyncio, {image_downloads.__name__} as d; print(asyncio.run(d.download(*{arguments}, max)))"
        trusting = ENVIRONMENT | {"SSL_CERT_FILE": str(certificate)}
        assert subprocess.check_output([sys.executable, "-c", program], env=trusting, text=True) == f"{ {0: TALL} }\n"


def test_other_hosts_are_never_contacted(root, smol, ernie, host, unlisted, tmp_path):
    (tmp_path / "wide.png").write_bytes(WIDE)
    refused(ernie, chat(image_part(f"http://{unlisted.name}/wide")), "no --allowed-media-domains")
    portless = Preprocessor(config_for(smolvlm(root), allowed_media_domains="127.0.0.1"))
    refused(portless, chat(image_part(f"http://{unlisted.name}/wide")), "not in --allowed-media-domains")
    for url, message in [
        (f"http://{unlisted.name}/wide", f"has a URL on {unlisted.name}, which is not in --allowed-media-domains"),
        (f"http://{host.name}/to/http:SLASHSLASH{unlisted.name}/wide", "redirected to a URL on .* not in"),
        (f"http://{host.name}@{unlisted.name}/wide", "user or password"),
        (f"http://{host.name}/to/{(tmp_path / 'wide.png').as_uri()}", "neither http nor https"),
        ((tmp_path / "wide.png").as_uri(), "neither http nor https"),
        (str(tmp_path / "wide.png"), "neither http nor https"),
        ("http://[", "not valid"),
    ]:
        refused(smol, chat(image_part(url)), message)
    assert not unlisted.seen


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "answered 404"),
        ("loop", "redirected more than 3 times"),
        ("large", "--max-image-bytes"),
        ("announced", "--max-image-bytes"),
        ("short", "could not be fetched"),
        ("page", "not a PNG"),
    ],
)
def test_a_hosts_faults_are_the_requests(smol, host, path, message):
    refused(smol, chat(image_part(f"http://{host.name}/{path}")), message)


def test_a_host_that_trickles_is_given_up(smol, host, monkeypatch):
    monkeypatch.setattr(image_downloads, "SECONDS", 0.2)
    refused(smol, chat(image_part(f"http://{host.name}/slow")), "did not arrive within 0.2 s")


def test_a_slow_host_holds_up_no_other_request(root, smol, host):
    async def scenario():
        transport = httpx.ASGITransport(app_alone(config_for(smolvlm(root)).settings, smol))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:

            def send(path, file):
                body = {"messages": [{"role": "user", "content": [image_part(file)]}]}
                return asyncio.create_task(client.post(path, json=body))

            host.seen.clear()
            stuck = [send(path, f"http://{host.name}/slow") for path in ["/tokenize", "/v1/chat/completions"] * 17]
            while len(host.seen) < len(stuck) and not any(task.done() for task in stuck):
                await asyncio.sleep(0.01)
            reply = await send("/tokenize", f"http://{host.name}/wide")
            assert reply.json()["tokens"].count(IMAGE_TOKEN) == 16 and not any(task.done() for task in stuck)

    asyncio.run(scenario())
