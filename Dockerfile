# docker build --build-arg STACK=cuda --tag funnelrank:0.3.0-cuda .
# docker build --build-arg STACK=cpu --tag funnelrank:0.3.0-cpu .
# docker build --target serve --tag funnelrank:0.3.0-serve .
# CUDA and NCCL come as wheels in the lock, and the driver from the node, so all start from plain Python.
FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# With a read-only root, the first process compiles the encoding passes into /tmp, and the others load them.
ENV NUMBA_CACHE_DIR=/tmp/numba
RUN useradd --uid 1000 --create-home funnelrank
WORKDIR /home/funnelrank
CMD ["funnelrank", "--help"]
# Each image first installs the project without its source, so that a change to the source reuses the dependencies.
COPY pyproject.toml LICENSE /opt/source/
RUN touch /opt/source/README.md

# For `funnelrank serve`: no torch, no Ray and no compiler.
FROM base AS serve
COPY locks/cpu.txt /opt/lock.txt
RUN pip install --constraint /opt/lock.txt "/opt/source[serve]"

COPY README.md /opt/source/
COPY funnelrank /opt/source/funnelrank
RUN pip install --no-deps /opt/source
# By number, so that Kubernetes can see that it is not root.
USER 1000

FROM base AS train
ARG STACK=cuda
# g++ builds the compiled step, and Triton's launchers. KubeRay's probes call wget. NCCL opens libibverbs to reach
# InfiniBand, and falls back to sockets without it; the cards' own drivers are in ibverbs-providers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libgomp1 libibverbs1 libtbb12 procps wget \
    && rm -rf /var/lib/apt/lists/*

COPY locks/${STACK}.txt /opt/lock.txt
# PyPI's torch is the CUDA build. Without --no-deps, torchrec would bring FBGEMM's CUDA build too.
RUN if [ "$STACK" = cpu ]; then \
      pip install --no-deps --index-url https://download.pytorch.org/whl/cpu --constraint /opt/lock.txt torch; \
    fi \
    && pip install --constraint /opt/lock.txt \
      "/opt/source[$STACK,delta,iceberg,prepare,ray,serve,tensorboard,tune,xgboost]" \
    && pip install --no-deps --constraint /opt/lock.txt torchrec

COPY README.md /opt/source/
COPY funnelrank /opt/source/funnelrank
RUN pip install --no-deps /opt/source \
    && python -c "from funnelrank.launch.stack import require_stack; require_stack()"

USER 1000
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
