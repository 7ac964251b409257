ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
# The scheduler hands the limiter to nodes of both kinds, so each image has it for both.
RUN case "$(uname -m)" in \
      x86_64) cross="gcc-aarch64-linux-gnu libc6-dev-arm64-cross" ;; \
      aarch64) cross="gcc-x86-64-linux-gnu libc6-dev-amd64-cross" ;; \
    esac \
 && apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev $cross
COPY . /source
RUN python -m venv /opt/gpudeck \
 && /opt/gpudeck/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source \
 && /opt/gpudeck/bin/python -c \
    "from gpudeck.limiter.files import library_for; assert library_for('amd64') and library_for('arm64')"

FROM ${BASE_IMAGE}
COPY --from=build /opt/gpudeck /opt/gpudeck
ENV PATH=/opt/gpudeck/bin:$PATH
USER 65532:65532
ENTRYPOINT ["gpudeck"]
