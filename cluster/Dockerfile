# From the top of the repository: docker build -f cluster/Dockerfile -t firedamp:0.1.0 .
FROM python:3.11-slim AS build
COPY . /source
RUN pip wheel --no-cache-dir --wheel-dir /wheels --constraint /source/constraints.txt '/source[grafana]'

FROM python:3.11-slim
# Not in a virtual environment: KubeRay starts Ray from a login shell, which resets PATH.
# Compiled now, since the root is read-only later, and Ray takes several times as long to start without bytecode.
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir --compile --no-index --find-links /wheels 'firedamp[grafana]' \
    && python -m compileall -q -x 'site-packages|/tests?/' /usr/local/lib/python3.11 \
    && useradd --uid 10001 --user-group --create-home firedamp
USER 10001:10001
WORKDIR /home/firedamp
ENTRYPOINT ["firedamp"]
CMD ["--help"]
