# From the repository's root, with a target of coordinator, ps, worker, join or client:
#
#   docker build -f deploy/Dockerfile --target worker -t rainband-worker .
#   docker build -f deploy/Dockerfile --target worker -t rainband-worker:cuda --build-arg VARIANT=cuda .

# Any Debian-like image whose python3 is 3.11 or newer and has venv.
ARG BASE=python:3.12-slim
# cpu or cuda, for worker and join. The other targets never use a GPU.
ARG VARIANT=cpu

FROM ${BASE} AS environment
# With OFFLINE=1, pip takes everything from deploy/wheels.
ARG OFFLINE=0
RUN python3 -m venv /opt/rainband \
    && printf '[global]\nno-cache-dir = 1\nfind-links = /wheels\nno-index = %s\n' "$OFFLINE" \
        > /opt/rainband/pip.conf \
    && /opt/rainband/bin/pip install --quiet --upgrade pip \
    && useradd --uid 10001 --no-create-home --home-dir /tmp rainband \
    && install -d -o rainband -g rainband -m 700 /var/lib/rainband
ENV PATH=/opt/rainband/bin:$PATH \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp \
    RAINBAND_HEALTH=0.0.0.0:7472 \
    RAINBAND_METRICS=0.0.0.0:9470
WORKDIR /tmp
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["python", "-m", "rainband.probe"]

FROM environment AS package
COPY . /source
RUN --mount=source=deploy/wheels,target=/wheels pip wheel --no-deps --wheel-dir /package /source

# The layers of dependencies come before our code, so that a change to it rebuilds little.
FROM environment AS without-torch
RUN --mount=source=deploy/wheels,target=/wheels --mount=source=pyproject.toml,target=/pyproject.toml \
    python -c 'import tomllib; print(*tomllib.load(open("/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
    | grep -v '^torch' | pip install -r /dev/stdin

FROM without-torch AS torch-cpu
ARG TORCH=torch==2.13.0
RUN --mount=source=deploy/wheels,target=/wheels \
    pip install "$TORCH" --index-url https://download.pytorch.org/whl/cpu \
    && pip config --site set global.extra-index-url https://download.pytorch.org/whl/cpu

# PyPI's build brings CUDA's libraries and Triton, which needs a C compiler when it first runs.
FROM without-torch AS torch-cuda
ARG TORCH=torch==2.13.0
RUN command -v g++ || { apt-get update && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*; }
RUN --mount=source=deploy/wheels,target=/wheels pip install "$TORCH" \
    && python -c 'import torch; assert torch.version.cuda, "pip chose a build of torch without CUDA"'
# GKE mounts the driver there, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM without-torch AS with-stores
# What a bucket needs, such as s3fs.
ARG STORE_PACKAGES=
RUN --mount=source=deploy/wheels,target=/wheels test -z "$STORE_PACKAGES" || pip install $STORE_PACKAGES

FROM with-stores AS client
RUN --mount=from=package,source=/package,target=/package pip install --no-deps /package/*.whl
USER 10001:10001
HEALTHCHECK NONE
ENTRYPOINT ["rainband"]

FROM with-stores AS coordinator
RUN --mount=source=deploy/wheels,target=/wheels pip install optuna tensorboard
RUN --mount=from=package,source=/package,target=/package pip install --no-deps /package/*.whl
ENV RAINBAND_LISTEN=0.0.0.0:7470 RAINBAND_HTTP=0.0.0.0:7480 RAINBAND_STATE=/var/lib/rainband/state
USER 10001:10001
EXPOSE 7470 7480
ENTRYPOINT ["rainband-coordinator"]

FROM torch-cpu AS ps
RUN --mount=from=package,source=/package,target=/package pip install --no-deps /package/*.whl
ENV RAINBAND_LISTEN=0.0.0.0:7471
USER 10001:10001
EXPOSE 7471
ENTRYPOINT ["rainband-ps"]

FROM torch-${VARIANT} AS training
# What your model files import, such as "scikit-learn transformers".
ARG PACKAGES=
# Naming the torch that is there keeps them from replacing it.
RUN --mount=source=deploy/wheels,target=/wheels pip install "$(pip freeze | grep '^torch==')" $PACKAGES
RUN --mount=from=package,source=/package,target=/package pip install --no-deps /package/*.whl
USER 10001:10001

# With a volume at /var/lib/rainband, a new container is the same machine to the cluster.
FROM training AS join
HEALTHCHECK NONE
ENTRYPOINT ["rainband", "join", "--state", "/var/lib/rainband/machine"]

FROM training AS worker
COPY --chmod=755 deploy/several-workers deploy/worker-with-server /usr/local/bin/
ENTRYPOINT ["rainband-worker"]
