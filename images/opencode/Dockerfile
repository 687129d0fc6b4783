# OpenCode, as Agent("opencode") installs it:  sandroom image build images/opencode
# BASE can be any image with Node, npm, git and ripgrep.
ARG BASE=host
FROM $BASE

RUN npm install --prefix /opt/opencode --cache /tmp/npm --ignore-scripts \
        --no-audit --no-fund --no-update-notifier opencode-ai@1.19.5 \
    && cd /opt/opencode/node_modules \
    && HOME=/tmp/npm node opencode-ai/postinstall.mjs \
    && rm -r opencode-linux-* \
    && HOME=/tmp/npm .bin/opencode --version \
    && rm -r /tmp/npm
ENV PATH=/opt/opencode/node_modules/.bin:$PATH
