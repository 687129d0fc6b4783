# Claude Code, as Agent("claude-code") installs it:  sandroom image build images/claude-code
# BASE can be any image with Node, npm and git, such as node:22.
ARG BASE=host
FROM $BASE

RUN npm install --prefix /opt/claude-code --cache /tmp/npm --ignore-scripts \
        --no-audit --no-fund --no-update-notifier @anthropic-ai/claude-code@2.1.358 \
    && cd /opt/claude-code/node_modules \
    && node @anthropic-ai/claude-code/install.cjs \
    && HOME=/tmp/npm .bin/claude --version \
    && rm -r /tmp/npm
ENV PATH=/opt/claude-code/node_modules/.bin:$PATH
