FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/graphkiln \
    && /opt/graphkiln/bin/pip install --no-cache-dir --constraint constraints.txt .

# onnxruntime-gpu takes the place of onnxruntime, and brings CUDA's libraries as packages.
FROM build AS build-cuda
RUN /opt/graphkiln/bin/pip uninstall --yes onnxruntime \
    && /opt/graphkiln/bin/pip install --no-cache-dir --constraint constraints.txt \
        'onnxruntime-gpu[cuda,cudnn]'

FROM python:3.11-slim AS base
# With Redis in the image, `docker run` alone is a whole service whose queue outlives a restart.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home graphkiln \
    && install --directory --owner graphkiln --mode 700 \
        /data /home/graphkiln/.cache /home/graphkiln/.cache/graphkiln
ENV PATH=/opt/graphkiln/bin:$PATH \
    ORT_DISABLE_TELEMETRY=1 \
    XDG_CACHE_HOME=/home/graphkiln/.cache \
    GRAPHKILN_DATA_DIR=/data \
    GRAPHKILN_HOST=0.0.0.0
USER graphkiln
VOLUME /data
ENTRYPOINT ["graphkiln"]

FROM base AS cuda-worker
COPY --from=build-cuda /opt/graphkiln /opt/graphkiln
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["worker", "--target", "cuda"]

FROM base
COPY --from=build /opt/graphkiln /opt/graphkiln
# Fill the kernel cache for each kind of CPU that may run the image, to spare its first compile.
# Workers copy from it into each tenant's cache, also where the image's files are read-only.
RUN python -m graphkiln.backend.native
EXPOSE 8000 50051
HEALTHCHECK --interval=10s --start-period=30s CMD ["python", "-m", "graphkiln_service.probe"]
CMD ["serve"]
