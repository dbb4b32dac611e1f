# One image for all components of gpuslice. From the checkout's root:
#   docker build --platform linux/amd64 -f deploy/Dockerfile -t IMAGE .
# BASE needs python3 (3.11 or newer) with venv, libstdc++, and glibc, which NVIDIA's libraries use.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
COPY . /source
RUN python3 -m venv /opt/gpuslice && /opt/gpuslice/bin/pip install --no-cache-dir /source
# A base that lacks a library fails here, and not later in the cluster.
RUN /opt/gpuslice/bin/python -c 'import agent.node.rpc, extender.serve.routes, webhook.serve.routes'

FROM ${BASE}
# Python's own images come without compiled files, and a read-only container would compile them at each start.
RUN python3 -c 'import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path("stdlib"), quiet=2)'
COPY --from=build /opt/gpuslice /opt/gpuslice
ENV PATH=/opt/gpuslice/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["gpuslice"]
