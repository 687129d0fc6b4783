# Codex, as Agent("codex") installs it:  sandroom image build images/codex
# BASE can be any image with Node, npm and git, such as node:22.
ARG BASE=host
FROM $BASE

RUN npm install --prefix /opt/codex --cache /tmp/npm --ignore-scripts \
        --no-audit --no-fund --no-update-notifier @openai/codex@0.177.3 \
    && cd /opt/codex/node_modules \
    && HOME=/tmp/npm .bin/codex --version \
    && rm -r /tmp/npm
ENV PATH=/opt/codex/node_modules/.bin:$PATH
