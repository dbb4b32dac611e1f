# One image for the webhook, the extender and the agent. From the checkout's root:
#   docker build -f deploy/Dockerfile -t IMAGE .
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/gpuslice && /opt/gpuslice/bin/pip install --no-cache-dir /source

FROM python:3.11-slim
COPY --from=build /opt/gpuslice /opt/gpuslice
ENV PATH=/opt/gpuslice/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["gpuslice"]
