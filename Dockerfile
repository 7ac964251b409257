ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
COPY . /source
RUN python -m venv /opt/gpudeck \
 && /opt/gpudeck/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source

FROM ${BASE_IMAGE}
COPY --from=build /opt/gpudeck /opt/gpudeck
ENV PATH=/opt/gpudeck/bin:$PATH
USER 65532:65532
ENTRYPOINT ["gpudeck"]
