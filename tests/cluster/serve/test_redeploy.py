"""Serve replaces and removes workers under load, as in a rolling update and a scale-down."""

import asyncio
import json
import subprocess
import sys

import pytest
from in_process_cluster import until
from rig import BACKEND
from served import ENVIRONMENT, SECRET
from tiny import alone, engine_for, essence, prompt, record

from batonserve.cluster.local.processes import free_port

_DRIVER = """
import json, sys
from batonserve.cluster.local.launcher import local_cluster
from batonserve.engine.config import make_engine_config
from batonserve.settings import make_settings

values = json.loads(sys.argv[1])
with local_cluster(make_engine_config(make_settings(**values)), print):
    from ray import serve
    from batonserve.cluster.serve.application import build_application
    from batonserve.cluster.serve.replica_spec import RegistryAddress, local_replica_spec

    input()
    registry = RegistryAddress(values["redis"], values["scheduler_topic"], 10)
    engine_config = make_engine_config(make_settings(**values | {"decode": 2}))
    serve._run(build_application(local_replica_spec(engine_config, registry)), name="baton", _blocking=False)
    input()
"""


@pytest.mark.slow
def test_streams_migrate_from_the_replicas_that_serve_stops(run, checkpoints, caplog):
    requests = [record(prompt(40, seed), 1000, seed) for seed in range(6)]
    expected = alone(engine_for(checkpoints.get()), requests)

    async def scenario(cluster):
        fleet, migrated = cluster.dispatcher.fleet, {}

        def workers():
            migrated.update({member.report.id: member.report.migrated_requests for member in fleet.members})
            return {member.report.id for member in fleet.members}

        async def client(request, answer):
            while len(workers()) != 2 or workers() & old:
                assert list(map(essence, await cluster.answer(request))) == answer

        values = {
            "model": str(cluster.folder),
            "device": "cpu",
            "backend": BACKEND,
            "cpu_threads": 1,
            "port": free_port(),
        }
        values |= {
            "prefill": 0,
            "decode": 3,
            "redis": cluster.url,
            "scheduler_topic": "topic",
            "cluster_secret": SECRET,
        }
        command = [sys.executable, "-c", _DRIVER, json.dumps(values)]
        with subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.PIPE, bufsize=0) as driver:
            old = await until(lambda: len(workers()) == 3 and workers())
            driver.stdin.write(b"\n")
            async with asyncio.timeout(300):
                await asyncio.gather(*map(client, requests, expected))
            assert sum(migrated.values()) and "Lost" not in caplog.text
            driver.stdin.write(b"\n")

    run(scenario)
