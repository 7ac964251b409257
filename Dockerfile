ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
# For the limiter.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY . /source
RUN python -m venv /opt/gpudeck \
 && /opt/gpudeck/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source

FROM ${BASE_IMAGE}
COPY --from=build /opt/gpudeck /opt/gpudeck
ENV PATH=/opt/gpudeck/bin:$PATH
USER 65532:65532
ENTRYPOINT ["gpudeck"]
