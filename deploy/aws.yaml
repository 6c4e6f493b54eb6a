# GPU nodes on AWS, which Ray starts and stops as the pools grow and shrink. NOT RUN: only checked against Ray's schema.
# Fill in an image with NVIDIA's driver and Python 3.11 or later, and open port 8000 of the head to your clients.
cluster_name: baton
max_workers: 8
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-east-1
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: ami-00000000000000000
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 2
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: ami-00000000000000000
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]

file_mounts:
  ~/baton: .
rsync_exclude: [.git, .venv*, __pycache__, "*.egg-info", .*_cache, .soft-roce]
cluster_synced_files: [~/.baton/env]

setup_commands:
  - ~/baton/deploy/node install boto3
head_start_ray_commands:
  - ~/baton/deploy/node head --autoscaling-config ~/ray_bootstrap_config.yaml
  - ~/baton/deploy/node serve deploy ~/baton/deploy/serve.yaml
worker_start_ray_commands:
  - ~/baton/deploy/node worker "$RAY_HEAD_IP"
