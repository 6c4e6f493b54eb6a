"""The Redis topic of a cluster that is deployed from a Serve config."""

import os

from batonserve.settings import Settings


def deployed_topic(settings: Settings) -> str:
    """In an upgrade, KubeRay runs two Ray clusters from one config, which must not take each other's workers.

    It gives each a name of its own, in a variable of every pod.
    """
    topic = settings.scheduler_topic or "baton"
    ray_cluster = os.environ.get("RAY_CLUSTER_NAME")
    return f"{topic}.{ray_cluster}" if ray_cluster else topic
