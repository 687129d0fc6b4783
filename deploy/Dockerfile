# One image for nodes and gateways. Its system is also what a default room has.
#
#   python -m build --wheel && docker build -f deploy/Dockerfile -t sandroom .

# Debian 13 is the first whose bubblewrap and runsc are recent enough.
ARG BASE=debian:trixie-slim
FROM $BASE

# For wall=microvm, add qemu-system-x86 and linux-image-cloud-amd64.
ARG PACKAGES="runsc"
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates curl mount passwd procps python3 python3-venv $PACKAGES \
 && find /var/lib/apt/lists /var/cache/apt -type f -delete

COPY constraints.txt dist/sandroom-*.whl /tmp/
RUN python3 -m venv /opt/sandroom \
 && /opt/sandroom/bin/pip install --no-cache-dir --constraint /tmp/constraints.txt \
        "$(echo /tmp/sandroom-*.whl)[cluster]" \
 && rm /tmp/constraints.txt /tmp/sandroom-*.whl

ENV PATH=$PATH:/opt/sandroom/bin SANDROOM_HOME=/var/lib/sandroom
USER 65532:65532
ENTRYPOINT ["sandroom"]
