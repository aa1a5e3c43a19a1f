# One image for the head and the workers. From the repository's root:
#   docker build --platform linux/amd64 -f clusters/Dockerfile -t unlearn-sweep .
# PyTorch's wheels bring the CUDA libraries, so the host supplies only the driver.
FROM python:3.14-slim-bookworm

ARG RAY_VERSION=2.61.0

# Ray's launcher sets nodes up with ssh and rsync. Triton compiles its GPU launchers with gcc on first use.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev openssh-client procps rsync \
    && rm -rf /var/lib/apt/lists/*

# The dependencies have a layer of their own, so a change to the code does not send gigabytes again.
# No virtual environment: the launcher's login shells reset PATH. Its AWS provider imports boto3.
COPY pyproject.toml constraints.txt /opt/unlearn-sweep/
WORKDIR /opt/unlearn-sweep
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*project['dependencies'], *project['optional-dependencies']['hf'], sep='\n')" > requirements.txt \
    && sed -i "s/^ray==.*/ray==${RAY_VERSION}/" constraints.txt \
    && pip install --no-cache-dir --constraint constraints.txt -r requirements.txt

COPY . .
RUN pip install --no-cache-dir --no-deps .

ENV HOME=/home/ray \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    HF_HUB_DISABLE_TELEMETRY=1

# The launcher mounts the token with mode 600, owned by the host's `ubuntu` user, whose id is 1000.
RUN useradd --create-home --uid 1000 --shell /bin/bash ray
USER 1000
WORKDIR /home/ray

# Without a bootstrap file, a head asks the clouds' metadata addresses where it runs, even with usage
# statistics off. On AWS the launcher replaces this one.
RUN mkdir .ray .cache && echo '{}' > ray_bootstrap_config.yaml
