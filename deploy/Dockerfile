# From the checkout's root: docker build -f deploy/Dockerfile -t baton .
# NOT RUN: only parsed. torch's wheels bring CUDA's libraries, and the container runtime brings the driver.
FROM python:3.12-slim-bookworm
# Triton compiles its launcher with gcc, and KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev redis-server wget \
    && rm -rf /var/lib/apt/lists/*
COPY . /opt/baton
RUN pip install --no-cache-dir --constraint /opt/baton/constraints.txt /opt/baton \
    && useradd --create-home --uid 1000 baton
USER baton
WORKDIR /home/baton
# Without this file, Ray probes the clouds' metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml
# GKE mounts the driver here, and leaves the loader's cache as it is. Triton searches this path too.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_worker_niceness=0 \
    RAY_SERVE_ENABLE_HA_PROXY=1 \
    RAY_preload_python_modules=batonserve.cluster.serve.haproxy \
    RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S=1 \
    RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=86400 \
    RAY_SERVE_PORT_QUARANTINE_S=150 \
    RAY_SERVE_THROUGHPUT_OPTIMIZED=1 \
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1
EXPOSE 8000
CMD ["baton", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0", "--ingress", "2"]
