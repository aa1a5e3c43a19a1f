"""Static checks of the deployment files in clusters/."""

import configparser
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

from orchestration.environment import NO_TELEMETRY

ROOT = Path(__file__).parents[1]
CLUSTERS = ROOT / "clusters"
FILES = sorted(path for path in CLUSTERS.rglob("*") if path.is_file())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def read_cluster_file(name):
    return (CLUSTERS / name).read_text()


def load_yaml_documents(name):
    return list(YAML(typ="safe").load_all(read_cluster_file(name)))


def to_list(value):
    return value if isinstance(value, list) else [value]


def load_policy_statements(policy):
    return json.loads(read_cluster_file(f"aws/policies/{policy}.json"))["Statement"]


def get_version_specifier(package):
    return next(
        requirement.specifier
        for requirement in map(Requirement, PROJECT["project"]["dependencies"])
        if requirement.name == package
    )


def read_image_ray_version():
    return re.search(r"^ARG RAY_VERSION=(\S+)", read_cluster_file("Dockerfile"), re.M)[1]


@pytest.fixture
def aws():
    """The cluster config merged with Ray's defaults, which could otherwise expose the cluster."""
    return prepare_config(load_yaml_documents("aws/cluster.yaml")[0])


@pytest.fixture(params=["raycluster", "rayjob"])
def kuberay(request):
    spec = load_yaml_documents(f"kubernetes/{request.param}.yaml")[0]["spec"]
    return spec.get("rayClusterSpec", spec)


@pytest.fixture
def services():
    return load_yaml_documents("mlflow/compose.yaml")[0]["services"]


def test_aws_config_passes_ray_validation(aws):
    validate_config(aws)


def test_aws_head_has_no_cpus_and_spot_workers_scale_from_zero(aws):
    workers = dict(aws["available_node_types"])
    head = workers.pop(aws["head_node_type"])
    assert head["resources"] == {"CPU": 0}
    assert "InstanceMarketOptions" not in head["node_config"]
    assert workers
    for worker in workers.values():
        assert worker["min_workers"] == 0 < worker["max_workers"]
        assert worker["resources"]["GPU"] >= 1
        assert worker["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"


def test_aws_nodes_are_private_and_require_token(aws):
    assert aws["auth_mode"] == "token"
    assert aws["provider"]["use_internal_ips"] is True
    assert "--dashboard-host=127.0.0.1" in aws["head_start_ray_commands"][-1]
    assert "0.0.0.0" not in json.dumps(aws)
    for name, node in aws["available_node_types"].items():
        node_config = node["node_config"]
        assert node_config["SubnetIds"] and node_config["SecurityGroupIds"]
        assert node_config["MetadataOptions"]["HttpTokens"] == "required"
        role = "unlearn-head" if name == aws["head_node_type"] else "unlearn-worker"
        assert node_config["IamInstanceProfile"] == {"Name": role}


def test_aws_nodes_install_nothing(aws):
    assert aws["head_setup_commands"] == aws["worker_setup_commands"] == []
    assert "pip install" not in json.dumps(aws)


@pytest.mark.parametrize("login_is_readable", [True, False])
def test_aws_head_requires_mlflow_credentials(aws, login_is_readable):
    python = "echo from-ssm" if login_is_readable else "return 1"
    variables = "$MLFLOW_TRACKING_PASSWORD $RAY_USAGE_STATS_ENABLED $RAY_enable_autoscaler_v2"
    stubs = f"python() {{ {python}; }}; ray() {{ /bin/sh -c 'echo {variables}'; }}; "
    process = subprocess.run(
        ["/bin/bash", "-c", stubs + aws["head_start_ray_commands"][-1]],
        env={"PATH": "/nonexistent", "RAY_USAGE_STATS_ENABLED": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == ((0, "from-ssm 0 1\n") if login_is_readable else (1, ""))


def test_bucket_policy_limits_roles_to_prefixes():
    granted = {}
    for statement in load_policy_statements("bucket"):
        if statement["Effect"] == "Allow":
            for role in statement["Principal"]["AWS"]:
                prefix = statement["Resource"].removeprefix("arn:aws:s3:::YOUR_BUCKET")
                actions = granted.setdefault(role.split("/")[-1], {}).setdefault(prefix, set())
                actions.update(to_list(statement["Action"]))
    write_actions = {"s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"}
    list_actions = {"s3:ListBucket", "s3:ListBucketMultipartUploads"}
    node_grants = {"": list_actions, "/data/*": {"s3:GetObject"}, "/store/*": write_actions}
    assert granted == {
        "unlearn-head": {
            **node_grants,
            "": {*list_actions, "s3:GetBucketVersioning", "s3:ListBucketVersions"},
            "/store/*": {*write_actions, "s3:DeleteObjectVersion"},
        },
        "unlearn-worker": node_grants,
        "unlearn-mlflow": {"": {"s3:ListBucket"}, "/mlflow/*": write_actions},
    }


@pytest.mark.parametrize("policy", ["head", "mlflow", "pull-image", "session-manager"])
def test_role_policies_have_no_wildcards(policy):
    unscoped = ("ec2:DescribeInstances", "ecr:GetAuthorizationToken", "ssm:UpdateInstanceInformation")
    for statement in load_policy_statements(policy):
        for action in to_list(statement["Action"]):
            assert "*" not in action and not action.startswith("s3:")
            if "*" in to_list(statement["Resource"]):
                assert action in unscoped or action.startswith("ssmmessages:")


def test_head_policy_is_scoped_to_cluster(aws):
    for statement in load_policy_statements("head"):
        actions, resources = to_list(statement["Action"]), to_list(statement["Resource"])
        if any(resource.endswith(":instance/*") for resource in resources):
            assert statement["Condition"]["StringEquals"] in (
                {"aws:RequestTag/ray-cluster-name": aws["cluster_name"]},
                {"aws:ResourceTag/ray-cluster-name": aws["cluster_name"]},
                {"ec2:CreateAction": "RunInstances"},
            )
        if "iam:PassRole" in actions:
            assert resources == ["arn:aws:iam::YOUR_ACCOUNT_ID:role/unlearn-worker"]


def test_kuberay_head_has_no_cpus_and_spot_workers_scale_from_zero(kuberay):
    assert kuberay["enableInTreeAutoscaling"] is True
    assert kuberay["autoscalerOptions"]["version"] == "v2"
    assert kuberay["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    assert "ON_DEMAND" in kuberay["headGroupSpec"]["template"]["spec"]["nodeSelector"].values()
    assert kuberay["workerGroupSpecs"]
    for group in kuberay["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        assert group["replicas"] == group["minReplicas"] == 0 < group["maxReplicas"]
        assert "SPOT" in pod["nodeSelector"].values()
        assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] >= 1


def test_kuberay_pods_are_private_and_require_token(kuberay):
    assert kuberay["authOptions"] == {"mode": "token"}
    assert kuberay["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not re.search("hostNetwork|hostPort|enableIngress|headService", json.dumps(kuberay))
    namespace_objects = load_yaml_documents("kubernetes/namespace.yaml")
    accounts = [item["metadata"]["name"] for item in namespace_objects if item["kind"] == "ServiceAccount"]
    head, *workers = (
        group["template"]["spec"]["serviceAccountName"]
        for group in [kuberay["headGroupSpec"], *kuberay["workerGroupSpecs"]]
    )
    assert head not in workers and {head, *workers} <= set(accounts)
    (policy,) = (item["spec"] for item in namespace_objects if item["kind"] == "NetworkPolicy")
    assert policy["podSelector"] == {}
    assert all(rule["from"] and "ipBlock" not in json.dumps(rule) for rule in policy["ingress"])


def test_rayjob_shuts_down_cluster_and_uses_s3_store():
    job = load_yaml_documents("kubernetes/rayjob.yaml")[0]["spec"]
    assert job["shutdownAfterJobFinishes"] is True
    assert "--store s3://YOUR_BUCKET/store" in job["entrypoint"]


def test_ray_and_mlflow_versions_match(kuberay):
    assert kuberay["rayVersion"] == read_image_ray_version()
    assert read_image_ray_version() in get_version_specifier("ray")
    assert re.search(r"mlflow\[auth\]==([\d.]+)", read_cluster_file("mlflow/Dockerfile"))[
        1
    ] in get_version_specifier("mlflow")


def test_image_requires_token_and_disables_telemetry():
    block = re.search(r"^ENV (.*)", read_cluster_file("Dockerfile").replace("\\\n", ""), re.M)[1]
    variables = dict(pair.replace('"', "").split("=") for pair in block.split())
    expected = NO_TELEMETRY | {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}
    assert expected.items() <= variables.items()


def test_image_installs_dependencies_and_hugging_face_extra():
    script = re.search(r'^RUN python -c "(.*)" > requirements.txt', read_cluster_file("Dockerfile"), re.M)[1]
    requirements = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()
    project = PROJECT["project"]
    assert requirements == [*project["dependencies"], *project["optional-dependencies"]["hf"]]


def test_build_context_contains_only_package():
    first, *rules = (
        line for line in read_cluster_file("Dockerfile.dockerignore").splitlines() if line[:1] != "#"
    )
    packages = {name.rstrip("*") for name in PROJECT["tool"]["setuptools"]["packages"]["find"]["include"]}
    assert first == "*"
    files = {"pyproject.toml", "constraints.txt", "README.md"}
    assert {rule[1:] for rule in rules if rule[:1] == "!"} == files | packages


def test_mlflow_requires_auth_and_is_private(services):
    server = services["mlflow"]
    assert "--app-name=basic-auth" in server["command"]
    assert server["ports"] == ["${PRIVATE_IP:-127.0.0.1}:5000:5000"]
    assert "ports" not in services["postgres"]
    assert server["environment"]["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert server["environment"]["MLFLOW_MODEL_CATALOG_URI"] == ""
    auth_config = configparser.ConfigParser()
    auth_config.read_string(read_cluster_file("mlflow/auth.ini"))
    assert "admin_password" not in auth_config["mlflow"]
    assert f"--backend-store-uri={auth_config['mlflow']['database_uri']}" in server["command"]


def test_cluster_files_contain_no_secrets():
    for path in FILES:
        content = path.read_text()
        assert not re.search(r"://[^/\s]+:[^/\s]+@|AKIA|PRIVATE KEY", content), path
        for value in re.findall(r"(?:PASSWORD|_KEY|_TOKEN)(?:=|: )(\S+)", content):
            assert re.fullmatch(r"\$\{\w+:\?\}|\$\(\w+", value), path


def test_deploy_guide_placeholders_and_paths_are_valid():
    guide = (ROOT / "docs" / "deploy.md").read_text()
    for name in {name for path in FILES for name in re.findall(r"YOUR_([A-Z_]+)", path.read_text())}:
        assert re.search(rf"export .*\b{name}=", guide), name
    for name in re.findall(r"\bclusters/([\w./-]+)", guide):
        assert (CLUSTERS / name).exists(), name
