"""The files that cannot be run here, against the schemas of what reads them."""

import json
import os
import subprocess
import sys
from importlib import resources
from pathlib import Path

import dockerfile
import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from batonserve import BatonError
from batonserve.cluster.deployed import application
from batonserve.cluster.serve.topic import deployed_topic
from batonserve.settings import make_settings

DEPLOY = Path(__file__).parents[2] / "deploy"


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


@pytest.mark.parametrize("name", ["cluster.yaml", "aws.yaml"])
def test_the_launchers_configs(name):
    jsonschema.validate(load(name), json.loads((resources.files("ray.autoscaler") / "ray-schema.json").read_text()))


@pytest.mark.parametrize("config", [load("serve.yaml"), yaml.safe_load(load("kuberay.yaml")["spec"]["serveConfigV2"])])
def test_the_serve_configs(config):
    (app,) = ServeDeploySchema(**config).applications
    assert app.import_path == f"{application.__module__}:{application.__name__}"
    assert make_settings(**app.args).live(app.deployments[0].user_config).ingress.min_replicas == 2


def test_kuberays_pods():
    cluster = load("kuberay.yaml")["spec"]["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"]
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)


def test_the_dockerfile():
    commands = dockerfile.parse_file(str(DEPLOY / "Dockerfile"))
    assert commands[0].cmd == "FROM" and {command.cmd.lower() for command in commands} <= set(dockerfile.all_cmds())


@pytest.mark.slow
def test_the_images_environment_finds_a_driver_where_gke_mounts_it(tmp_path):
    """The image's root is a folder here, and the driver an empty library."""
    commands = dockerfile.parse_file(str(DEPLOY / "Dockerfile"))
    (path,) = (command.value[1] for command in commands if command.value[0] == "LD_LIBRARY_PATH")
    mount = tmp_path / "usr/local/nvidia/lib64"
    mount.mkdir(parents=True)
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", mount / "libcuda.so.1"], check=True)
    script = """import ctypes
from triton.backends.nvidia.driver import libcuda_dirs
libcuda_dirs()  # raises if it finds none
ctypes.CDLL("libcuda.so.1")"""
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(f"{tmp_path}{folder}" for folder in path.split(":"))}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("topic", [None, "mine"])
def test_the_ray_clusters_of_a_kuberay_upgrade_have_topics_of_their_own(monkeypatch, topic):
    settings = make_settings(model="toy", scheduler_topic=topic)
    monkeypatch.delenv("RAY_CLUSTER_NAME", raising=False)
    assert deployed_topic(settings) == (topic or "baton")
    for name in ("baton-x7k2p", "baton-m4q9z"):
        monkeypatch.setenv("RAY_CLUSTER_NAME", name)
        assert deployed_topic(settings) == f"{topic or 'baton'}.{name}"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "Set device"),
        ({"Device": "cpu"}, "BATON_REDIS"),
        ({"max-model-length": 5}, "Did you mean"),
        ({"device": "cpu", "ssl-certfile": "chain.pem"}, "http_options"),
    ],
)
def test_bad_arguments_name_the_cause(args, message):
    with pytest.raises(BatonError, match=message):
        application({"model": "toy"} | args)
