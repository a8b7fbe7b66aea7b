# REDIS_PASSWORD=$(openssl rand -hex 16) docker compose up --build --scale worker=2

x-graphkiln: &graphkiln
  build: .
  init: true
  restart: unless-stopped
  environment:
    GRAPHKILN_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD to letters and digits}@redis:6379/0
  volumes:
    - data:/data
  depends_on:
    redis:
      condition: service_healthy

services:
  api:
    <<: *graphkiln
    command: ["serve", "--workers", "0"]
    # The service does not check who calls it, so it is published to this host alone.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051

  worker:
    <<: *graphkiln
    command: ["worker"]
    # A worker has no port. The API's /readyz fails when none is running.
    healthcheck:
      disable: true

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
