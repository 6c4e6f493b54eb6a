"""vLLM's command lines, config files and arguments, as Baton's settings."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from batonserve import BatonError
from batonserve.cluster.cli.main import app
from batonserve.cluster.cli.serve_arguments import read_arguments
from batonserve.given_settings import as_flag
from batonserve.settings import NAMES, Settings, check_settings, make_settings
from batonserve.vllm_counterparts import COUNTERPARTS
from batonserve.vllm_flags import FLAGS, SHORT_FLAGS

YARN = {"rope_type": "yarn", "factor": 4.0}
ADAPTERS = {"a": "/x", "b": "/y z"}


def serve(line):
    arguments = read_arguments(shlex.split(line))
    return check_settings(arguments.given, arguments.problems)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 -q wint8", {"tensor_parallel_size": 2, "quantization": "wint8"}),
        ("-dp=2 -ep m", {"data_parallel_size": 2, "enable_expert_parallel": True}),
        ("--model m --tensor_parallel_size=2", {"tensor_parallel_size": 2}),
        ("m --model=m --tensor-parallel 4 --prefill 2", {"tensor_parallel_size": 4, "prefill": 2}),
        ("--enforce-eager --trust-remote-code m", {"enforce_eager": True}),
        (
            "--enforce-eager True m --enable-prefix-caching=false",
            {"enforce_eager": True, "enable_prefix_caching": False},
        ),
        ("m --enable-prefix-caching --disable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --enable-prefix-caching --no-enable-prefix-caching --enable-prefix-caching", {}),
        ("m --port 1 ' ' ' --port' 2", {"port": 2}),
        ("m --max-model-len 32k --max-num-batched-tokens 8K", {"max_model_len": 32000, "max_num_batched_tokens": 8192}),
        ("m --max-model-len 32K", {"max_model_len": 32768}),
        ("m --max-model-len 25.6k", {"max_model_len": 25600}),
        ("m --max-model-len 1M", {"max_model_len": 2**20}),
        ("m --max-model-len -1", {"max_model_len": "auto"}),
        ("m --dtype float --kv-cache-dtype fp8_e4m3", {"dtype": "float32", "kv_cache_dtype": "fp8"}),
        ("m -q fp8 --load-format safetensors", {"quantization": "block_wise_fp8"}),
        ("m --quantization gptq_marlin", {"quantization": "gptq"}),
        ("m --generation-config vllm", {"generation_config": "none"}),
        ("m --generation-config /My_Folder", {"generation_config": "/My_Folder"}),
        ("m --served-model-name a b --port 1", {"served_model_name": ("a", "b"), "port": 1}),
        ("m --served-model-name 'a b,c'", {"served_model_name": ("a b,c",)}),
        ("--served-model-name a m --api-key -k", {"served_model_name": ("a",), "api_key": "-k"}),
        ("m --api-key a b --port 1 --api-key=c", {"api_key": ("a", "b", "c"), "port": 1}),
        ("--served-model-name a b -- m", {"served_model_name": ("a", "b")}),
        ("m --lora-modules a=/x 'b=/y z'", {"lora_modules": ADAPTERS}),
        ("m --lora-modules 'a=/x,b=/y z'", {"lora_modules": ADAPTERS}),
        (
            """m --lora-modules a=/x '{"name": "b", "path": "/y z", "base_model_name": "m"}'""",
            {"lora_modules": ADAPTERS},
        ),
        ("""m --lora-modules '{"name": "a", "path": "/x"}'""", {"lora_modules": {"a": "/x"}}),
        ("m --allowed-media-domains a.org [::1]:80", {"allowed_media_domains": ("a.org", "[::1]:80")}),
        ("""m --allowed-origins '["*"]' --allowed-methods '["*"]'""", {"allowed_origins": ("*",)}),
        (
            "m --hf-overrides.rope_scaling.rope_type yarn --hf_overrides.rope_scaling.factor=4",
            {"hf_overrides": {"rope_scaling": YARN}},
        ),
        (
            """m --rope-scaling '{"rope_type": "yarn", "factor": 4}' --rope-theta 1e6 --hf-overrides '{"a": 1}'""",
            {"hf_overrides": {"a": 1, "rope_scaling": YARN, "rope_theta": 1e6}},
        ),
        (
            "m --hf-overrides.A-b+ x --hf-overrides.A-b+=y,z --hf-overrides.n 4K --hf-overrides.gone null",
            {"hf_overrides": {"A-b": ["x", "y", "z"], "n": 4096, "gone": None}},
        ),
        (
            "m --default-chat-template-kwargs.enable_thinking=False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            "m --speculative-config.method mtp -sc.num_speculative_tokens 1",
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
        ),
        (
            "m --speculative-model d --num-speculative-tokens 5",
            {"speculative_config": {"method": "draft", "model": "d", "num_speculative_tokens": 5}},
        ),
        ("m --task embed", {"runner": "pooling"}),
        ("m --runner pooling --convert classify", {"runner": "pooling"}),
        ("m --task generate --convert none", {"runner": "generate"}),
        ("""m --limit-mm-per-prompt '{"image": {"count": 2, "width": 9}, "video": 0}'""", {"max_images": 2}),
        ("m --limit-mm-per-prompt image=3,video=1", {"max_images": 3}),
        ("m --limit-mm-per-prompt.image 0 --language-model-only", {"max_images": 0}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("m -O3 -pp 1 --cpu-offload-gb 0.0 --no-enable-sleep-mode --cudagraph-capture-sizes 1 2 -cc.mode 3", {}),
    ],
)
def test_a_command_line_means_what_it_does_to_vllm(line, expected):
    assert serve(line) == Settings(model="m", **expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --port", "--port needs a value"),
        ("m --revision -tp 2", "--revision needs a value"),
        ("m n", "too many words after serve"),
        ("""m --hf-overrides {"a": 1}""", "too many words after --hf-overrides"),
        ("m --hf-overrides \"{'a': 1}\"", "strings in double quotes"),
        ("m --hf-overrides [1]", "a JSON object"),
        ("m --hf-overrides.a NaN", "only what JSON can hold"),
        (f"m --hf-overrides.a {'x' * 2**15}", "at most 32768 bytes"),
        ("m --max-model-len 1.5K", r"32K \(32,768\)"),
        ("m --max-model-len 0", "2 or more"),
        ("m --enforce-eager=maybe", "true or false"),
        ("m --task reward", "--task cannot be honoured"),
        ("m --task embed --runner generate", "sets runner, which is already set"),
        ("m --rope-theta 1 --hf-overrides.rope_theta 2", "sets hf_overrides.rope_theta"),
        ("m --structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace cannot be set"),
        ("m --override-generation-config.do_sample false", "It has do_sample"),
        ("m --allowed-methods GET", "--allowed-methods cannot be honoured"),
        ("m --kv-cache-dtype fp8_e5m2", "Setting kv_cache_dtype"),
        ("m --chat-template absent.jinja", "cannot read absent.jinja"),
        ("m --chat-template '{% if %}'", "line 1 is not valid Jinja"),
        ("m --max-num 4", "There is no setting 'max_num'"),
        ("--served-model-name a b --lora-modules a=/x m", "Setting model"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(BatonError, match=message):
        serve(line)


def test_every_problem_is_reported_at_once_and_no_key_is_shown():
    line = "m -pp 2 --ssl-ca-certs k --port many --revison v1 --hf-token hunter1 --api-key hunter2 hunter3 --api-key= "
    line += "--cluster-secret hunter4hunter4hunter4 hunter5 --enable-nccl-comm-suspend --trust-remote-code"
    error = CliRunner().invoke(app, ["serve", *line.split()]).exception
    heading, *lines = str(error).splitlines()
    assert isinstance(error, BatonError) and heading == "The settings have 8 problems:" and "hunter" not in str(error)
    causes = ["--tensor-parallel-size", "proxy", "Setting port", "'revision'", "$HF_TOKEN", "Setting api_key"]
    causes += ["after --cluster-secret", "docs/rl.md"]
    assert sorted(sum(cause in line for cause in causes) for line in lines) == [1] * 8


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("prot", "port"),
        ("gpu_utilization", "gpu_memory_utilization"),
        ("trust_remote_cod", "trust_remote_code"),
        ("version", None),
        ("max_tokens", None),
        ("temperature", None),
        ("model_path", None),
    ],
)
def test_only_a_close_name_is_suggested(name, suggestion):
    with pytest.raises(BatonError) as error:
        make_settings(model="m", **{name: 1})
    assert re.findall(r"Did you mean '(\w+)'", str(error.value)) == [suggestion] * bool(suggestion)


def test_flags_without_effect_are_named_once(caplog):
    settings = serve("m --trust-remote-code --disable-log-requests --disable-log-stats -pp 1")
    make_settings(**settings.model_dump())
    (message,) = caplog.messages
    assert re.findall(r"^  (--.*?):", message, re.MULTILINE) == [
        "--trust-remote-code",
        "--disable-log-requests, --disable-log-stats",
        "--pipeline-parallel-size",
    ]


def test_each_of_vllms_flags_is_accepted_or_refused_by_its_value():
    assert not FLAGS.keys() & {*Settings.model_fields, *COUNTERPARTS} and set(SHORT_FLAGS.values()) <= NAMES.known
    for name, flag in FLAGS.items():
        line = f"m {as_flag(name)} {'' if flag.is_switch else 77}"
        if flag.harmless is None:
            assert serve(line) == Settings(model="m")
            continue
        with pytest.raises(BatonError, match=f"^{as_flag(name)} cannot be honoured"):
            serve(line)
        for value in flag.harmless:
            assert serve(f"m {as_flag(name)} {value}") == Settings(model="m")


def test_flags_a_file_and_arguments_give_the_same_settings(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages }}")
    (tmp_path / "vllm.yaml").write_text(
        f"model: m\nserved-model-name: [a, b]\ndtype: bfloat16\nmax-model-len: 32k\ntrust-remote-code: true\n"
        f"no-enable-prefix-caching: true\nchat-template: {template}\ncompilation-config: {{pass_config: {{a: true}}}}\n"
        "hf-overrides:\n  rope_scaling: {rope_type: yarn, factor: 4.0}\nlimit-mm-per-prompt: {image: 2}\n"
        "lora-modules:\n- {name: c, path: /x}\nuvicorn-log-level: info\nenable-sleep-mode: false\n"
    )
    flags = serve(
        f"m --served-model-name a b --dtype bfloat16 --max-model-len 32k --no-enable-prefix-caching --chat-template "
        f"""{template} --rope-scaling '{{"rope_type": "yarn", "factor": 4}}' --max-images 2 --lora-modules c=/x"""
    )
    arguments = make_settings(
        model=Path("m"),
        served_model_name=["a", "b"],
        dtype=torch.bfloat16,
        max_model_len=32000,
        enable_prefix_caching=False,
        chat_template=template,
        hf_overrides={"rope_scaling": YARN},
        limit_mm_per_prompt={"image": 2},
        lora_modules={"c": "/x"},
        gpu_memory_utilization=None,
        mm_processor_kwargs=None,
        trust_remote_code=True,
    )
    assert serve(f"--config {tmp_path / 'vllm.yaml'}") == flags == arguments
    assert flags.chat_template == "{{ messages }}"


def test_flags_override_the_file_under_any_spelling(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("model: m\nhf-overrides: {a: 1}\nhf-overrides.b: 2\nenforce-eager: true\nno-enable-lora: true\n")
    settings = serve(f"n --config {file} --hf-overrides.c 3 --no-enforce-eager --enable-lora")
    assert settings == Settings(model="n", hf_overrides={"a": 1, "b": 2, "c": 3}, enable_lora=True)
    assert serve(f"""--hf-overrides '{{"c": 3}}' --config={file}""").hf_overrides == {"c": 3}


def test_the_help_lists_every_setting():
    result = CliRunner().invoke(app, ["serve", "m", "--help=all"])
    assert result.exit_code == 0 and "-tp, --tensor-parallel-size" in result.output
    assert not [name for name in Settings.model_fields if f"{as_flag(name)} " not in result.output]


def test_the_page_for_vllms_users_puts_each_flag_in_its_place():
    page = (Path(__file__).parents[3] / "docs/vllm.md").read_text()
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.MULTILINE))

    def listed(section):
        cells = "".join(re.findall(r"^\|(.*?)\|", sections[section], re.MULTILINE))
        names = [name.replace("-", "_") for name in re.findall(r"`--([\w-]+)", cells)]
        return {(NAMES.switch(name) or [name])[0] for name in names}

    assert listed("Honoured") == COUNTERPARTS.keys()
    assert {FLAGS[name].harmless for name in listed("Accepted")} == {None}
    assert None not in {FLAGS[name].harmless for name in listed("Refused") - {"load_format"}}
