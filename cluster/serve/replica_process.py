"""Prepares a process of Ray's for one of Baton's replicas."""

import logging
import os
import socket
import sys

import ray

from batonserve.cluster.log_files import LogFile
from batonserve.cluster.serve.replica_spec import ReplicaSpec


def prepare_replica(replica_spec: ReplicaSpec, name: str) -> str:
    """Mend two sockets that Serve opens after a replica's constructor, and has no setting for.

    Its gRPC port would be on every interface. Its HTTP port would lack SO_REUSEADDR, so that the closed connections of
    the last ingress would keep the next one from the port, which Serve then never tries again.
    """
    from ray.serve._private import http_util, replica

    host, add_port = prepare_process(replica_spec, name), replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))
    http_util.set_socket_reuse_port = lambda sock: sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    replica.start_asgi_http_server = lambda *arguments, **options: http_util.start_asgi_http_server(
        *arguments, **options | {"enable_so_reuseport": True}
    )
    return host


def prepare_process(replica_spec: ReplicaSpec, name: str) -> str:
    """Set the environment, send our log to the driver's terminal and a file, and give the node's address.

    With a `runtime_env` for that, an actor could not take one of the processes that Ray has started ahead.
    """
    os.environ.update(replica_spec.environment)
    host: str = ray.util.get_node_ip_address()
    log = logging.getLogger("batonserve")
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.__stderr__))
        if folder := replica_spec.settings.log_dir:
            _log_to_file(log, folder, name)
    log.setLevel(logging.INFO)
    log.propagate = False
    return host


def _log_to_file(log: logging.Logger, folder: str, name: str) -> None:
    try:
        file = LogFile(folder, name)
    except OSError as error:
        log.warning("This %s keeps no log file: %s", name, error)
        return
    log.addHandler(file)
    logging.getLogger("ray.serve").addHandler(file)  # which tells of a replica's uncaught errors
