# TypeScript, ready to run and to check:  sandroom image build images/node
# BASE can be any image with Node and npm, such as node:22-slim.
ARG BASE=host
FROM $BASE

RUN npm install --prefix /opt/npm --cache /tmp/npm --no-audit --no-fund \
        @types/node prettier tsx typescript \
    && rm -r /tmp/npm
ENV PATH=/opt/npm/node_modules/.bin:$PATH

WORKDIR /workspace
