# A head without GPUs, and up to 8 spot workers with one L4 each. Start it with `ray up`.
cluster_name: raytrain
max_workers: 8
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2
  # Spot instances cannot be stopped and kept.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    # No CPUs on offer, so that no trial runs beside the driver.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      InstanceType: g6.xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]

# Made by `python -m build --wheel`. The path is relative to where `ray up` runs.
file_mounts:
  ~/wheels: dist
setup_commands:
  - pip install ~/wheels/raytrain-*.whl
head_setup_commands:
  - pip install boto3

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --metrics-export-port=8080 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
