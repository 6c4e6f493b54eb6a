# Hosts that you have: `ray up deploy/cluster.yaml`, from the checkout's root. Fill in the addresses and the login.
# They need Debian or Ubuntu, Python 3.11 or later, NVIDIA's driver, sshd, rsync, and sudo without a password.
cluster_name: baton
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]
auth:
  ssh_user: root
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/baton: .
rsync_exclude: [.git, .venv*, __pycache__, "*.egg-info", .*_cache, .soft-roce]
cluster_synced_files: [~/.baton/env]  # the keys, which the head draws

setup_commands:
  - ~/baton/deploy/node install
head_start_ray_commands:
  - ~/baton/deploy/node head --autoscaling-config ~/ray_bootstrap_config.yaml
  - ~/baton/deploy/node serve deploy ~/baton/deploy/serve.yaml
worker_start_ray_commands:
  - ~/baton/deploy/node worker "$RAY_HEAD_IP"
