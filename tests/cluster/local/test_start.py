"""`baton serve`: the other ways to start, and the ways to fail."""

import os
import shutil
import socket
from pathlib import Path

import pytest
from served import ENVIRONMENT, Served, baton
from tiny import alone, engine_for, prompt, record

from batonserve.cluster.local.processes import free_port


@pytest.mark.slow
def test_undivided_with_the_registry_in_memory_from_a_config_file(checkpoints, tmp_path):
    config = tmp_path / "baton.yaml"
    config.write_text("version: 1\nprefill: 0\ndecode: 5\ndevice: cpu\n")
    folders = [path for path in ENVIRONMENT["PATH"].split(os.pathsep) if not shutil.which("redis-server", path=path)]
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    environment = ENVIRONMENT | {"PATH": os.pathsep.join([*folders, str(tmp_path)])}
    with Served(checkpoints.get(), "--config", config, "--decode", 1, environment=environment) as served:
        assert "Registry: in memory" in served.log
        request = record(prompt(70), seed=1)
        assert list(served.answer(request)) == [step[:2] for step in alone(engine_for(served.model), [request])[0]]
        assert served.cluster()["registry"] == "memory"
        assert [(worker["role"], worker["kv_bytes_received"]) for worker in served.workers()] == [("decode", 0)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--decode", "0"], "Setting decode"),
        (["--dtype", "int4"], "Setting dtype"),
        (["--max-model-len", "99999"], "the model's context is 2048"),
        (["--num-gpu-blocks-override", "4"], "Lower --max-model-len"),
        (["--kv-transport", "cuda-ipc"], "Use auto or shm"),
        (["--admin-key", "short"], "Setting admin_key"),
        (["--admin-key", "k" * 16, "--api-key", "k" * 16], "must differ"),
        (["--scaling", '{"decode": {"max_replica": 2}}'], "Try 'decode.max_replicas'"),
        (["--config", "absent.yaml"], "Cannot read the config file"),
        (["--log-dir", "/dev/null/logs"], "Cannot write to --log-dir"),
    ],
)
def test_a_bad_setting_is_one_line(checkpoints, flags, message):
    result = baton("serve", checkpoints.get(), "--device", "cpu", "--port", free_port(), *flags)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1


def test_why_a_start_failed_stays_in_the_default_folder_for_logs(checkpoints):
    result = baton("serve", checkpoints.get(), "--port", free_port(), "--api-keys-file", "absent.yaml")
    newest = max(Path(ENVIRONMENT["XDG_STATE_HOME"], "baton/logs").iterdir())
    assert "Cannot read the API keys" in result.stderr and "ERROR Cannot read the API keys" in newest.read_text()


def test_a_taken_port_and_an_absent_redis(checkpoints):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in baton("serve", checkpoints.get(), "--port", taken.getsockname()[1]).stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        result = baton("serve", checkpoints.get(), "--port", free_port(), "--redis", url)
    assert "Cannot use the Redis" in result.stderr and "hunter2" not in result.stderr + result.stdout


@pytest.mark.slow
def test_a_worker_that_cannot_load_ends_the_command_with_the_cause(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints.get(), tmp_path / "model")
    min(folder.glob("*.safetensors")).write_bytes(b"not weights")
    result = baton("serve", folder, "--device", "cpu", "--prefill", 0, "--port", free_port())
    assert result.returncode == 1 and "is not a whole safetensors file" in result.stderr.splitlines()[-1]
