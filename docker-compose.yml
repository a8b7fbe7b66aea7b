#   export REDIS_PASSWORD=$(openssl rand -hex 16)
#   docker compose run --rm --build api keys add my-team    # prints the API key, once
#   docker compose up --build --scale worker=2              # with a GPU: --profile gpu
#
# A worker's threads and memory caps follow WORKER_CPUS (0 is all) and WORKER_MEMORY.

x-graphkiln: &graphkiln
  build: .
  init: true
  restart: unless-stopped
  # A running compile has 25 seconds to finish, and then goes back to the queue.
  stop_grace_period: 40s
  environment:
    GRAPHKILN_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD to letters and digits}@redis:6379/0
    # The API reaches hosted sessions over the Compose network.
    GRAPHKILN_SESSION_HOST: 0.0.0.0
  volumes:
    - data:/data
  depends_on:
    redis:
      condition: service_healthy

services:
  api:
    <<: *graphkiln
    command: ["serve", "--workers", "0"]
    # Before you publish these to other hosts, set GRAPHKILN_TLS_CERT and GRAPHKILN_TLS_KEY.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051

  worker:
    <<: *graphkiln
    command: ["worker"]
    cpus: ${WORKER_CPUS:-0}
    mem_limit: ${WORKER_MEMORY:-8g}
    # A worker has no health check. The API's /readyz fails when none is running.
    healthcheck:
      disable: true

  gpu-worker:
    <<: *graphkiln
    profiles: [gpu]
    build:
      context: .
      target: cuda-worker
    cpus: ${WORKER_CPUS:-0}
    mem_limit: ${WORKER_MEMORY:-8g}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: ["redis-server", "--appendonly", "yes", "--requirepass", "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

volumes:
  data:
  redis:
