# A CPU head, and GPU spot workers that start from zero. docs/deploy.md fills in the placeholders.
cluster_name: unlearn-sweep  # policies/head.json names it too
auth_mode: token  # `ray up` copies your token to the nodes
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: YOUR_AWS_REGION
  use_internal_ips: true
  cache_stopped_nodes: false  # a stopped node would keep its disk, and the data cached on it

auth:
  ssh_user: ubuntu
  # Your machine reaches the head through Session Manager. The head reaches the workers directly.
  ssh_proxy_use_node_id: true
  ssh_proxy_command: >-
    aws ssm start-session --region YOUR_AWS_REGION --target %h
    --document-name AWS-StartSSHSession --parameters portNumber=%p

docker:
  image: YOUR_IMAGE
  container_name: ray
  disable_automatic_runtime_detection: true
  run_options:
    - --ulimit nofile=65536:65536
    - --env AWS_DEFAULT_REGION=YOUR_AWS_REGION
  head_run_options:
    - --env MLFLOW_TRACKING_URI=YOUR_MLFLOW_URI
    - --env MLFLOW_TRACKING_USERNAME=sweeps
  worker_run_options:
    - --gpus all
    - --env UNLEARN_CACHE_GB=240  # room for ImageNet-1k, decoded; `unlearn plan` gives a sweep's need

head_node_type: head
available_node_types:
  head:
    # No work is scheduled here. Its 32 GB are for the driver and about 0.5 GB a running Ray Train job.
    resources: {CPU: 0}
    node_config:
      <<: &machine
        ImageId: YOUR_AMI
        SubnetIds: [YOUR_SUBNET_A, YOUR_SUBNET_B]
        # Left out, Ray would make a group that opens SSH to every address.
        SecurityGroupIds: [YOUR_SECURITY_GROUP]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 400, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
      InstanceType: m6i.2xlarge
      # Left out, Ray would make a role with full access to EC2 and S3.
      IamInstanceProfile: {Name: unlearn-head}
  gpu-1:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: unlearn-worker}
      InstanceMarketOptions: {MarketType: spot}
  gpu-4:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      <<: *machine
      InstanceType: g6.12xlarge
      IamInstanceProfile: {Name: unlearn-worker}
      InstanceMarketOptions: {MarketType: spot}

initialization_commands:
  - >-
    aws ecr get-login-password --region YOUR_AWS_REGION
    | docker login --username AWS --password-stdin YOUR_ACCOUNT_ID.dkr.ecr.YOUR_AWS_REGION.amazonaws.com

# The image has everything. Left out, these would fall back to installing a nightly build of Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # `ray up` overrides the image's choice on usage statistics with your machine's, so it is made again here.
  - >-
    MLFLOW_TRACKING_PASSWORD=$(python -c 'import boto3; print(boto3.client("ssm").get_parameter(Name="/unlearn-sweep/sweeps-password", WithDecryption=True)["Parameter"]["Value"])') &&
    export MLFLOW_TRACKING_PASSWORD RAY_USAGE_STATS_ENABLED=0 RAY_enable_autoscaler_v2=1 &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
