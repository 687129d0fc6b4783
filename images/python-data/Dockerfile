# Tables, statistics and charts:  sandroom image build images/python-data
# BASE can be any image with Python and pip, such as python:3.12-slim.
ARG BASE=host
FROM $BASE

RUN python3 -m pip install --no-cache-dir --no-compile --only-binary :all: \
        --quiet --root-user-action ignore matplotlib numpy openpyxl pandas pyarrow \
    && cd "$(python3 -c 'import site; print(site.getsitepackages()[0])')" \
    && rm -rf pandas/tests matplotlib/tests pyarrow/tests \
    && python3 -m compileall -qq -j0 -x /tests/ .

# matplotlib looks for fonts on its first import, which would otherwise be in every room.
ENV MPLCONFIGDIR=/opt/matplotlib
RUN python3 -c "import matplotlib.font_manager" && chmod -R a+rwX $MPLCONFIGDIR

WORKDIR /workspace
