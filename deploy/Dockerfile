# One image for all parts of gpuslice. From the checkout's root:
#   docker build -f deploy/Dockerfile -t IMAGE .
# BASE needs python3 (3.11 or newer) with venv, and glibc, against which NVIDIA's libraries are linked.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
COPY . /source
RUN python3 -m venv /opt/gpuslice && /opt/gpuslice/bin/pip install --no-cache-dir /source

FROM ${BASE}
COPY --from=build /opt/gpuslice /opt/gpuslice
ENV PATH=/opt/gpuslice/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["gpuslice"]
