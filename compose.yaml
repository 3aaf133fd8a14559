# The example jobs on PostgreSQL and Redis. See docs/deploying.md.
#
#   docker compose up --build --detach --scale worker=3
#   docker compose exec worker celery -A workers batch run reconcile --new
#
# The workers launch close_day each business night, as workers/schedule.py says.
# Flower is at http://127.0.0.1:5555/batch. To run with no Redis, add compose.no-redis.yaml.

x-environment: &environment
  CELERY_BROKER_URL: redis://redis:6379/0
  BATCH_DATABASE_URL: postgresql+psycopg://batch@postgres:5432/batch
  BATCH_MODE: ${BATCH_MODE:-broker}
  # Not in the URL, where some characters would need escaping.
  PGPASSWORD: ${POSTGRES_PASSWORD:-batch}

x-app: &app
  build:
    context: .
    dockerfile: workers/Dockerfile
  init: true
  restart: unless-stopped
  environment: *environment
  # Not on Redis: Celery waits for its broker by itself, and the stack may have none.
  depends_on:
    postgres:
      condition: service_healthy

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: batch
      POSTGRES_DB: batch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-batch}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that sets up a new volume listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=batch]
      interval: 3s
      timeout: 5s
      retries: 5
      start_period: 60s

  redis:
    image: redis:7
    restart: unless-stopped
    # A launched job survives losing Redis. Your other tasks do not.
    command: [redis-server, --port, "6379", --appendonly, "yes"]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s
      timeout: 5s
      retries: 5

  worker:
    <<: *app
    # --scale wins over this, but only until the next `up`.
    deploy:
      replicas: ${WORKERS:-1}
    # With exec, so that SIGTERM reaches Celery.
    command:
      - sh
      - -c
      - exec celery -A workers worker --hostname=worker@$$HOSTNAME --concurrency=${WORKER_SLOTS:-2} --task-events --loglevel=INFO
    # On SIGTERM a step commits its open chunk and moves to another worker. A tasklet has this long to finish.
    stop_grace_period: ${WORKER_GRACE:-2m}
    volumes:
      - files:/data
    healthcheck:
      test: [CMD-SHELL, "celery -A workers inspect ping --destination=worker@$$HOSTNAME --timeout=5"]
      interval: 30s
      timeout: 20s
      retries: 3
      start_period: 30s

  flower:
    <<: *app
    command: [celery, -A, workers, flower, --port=5555]
    environment:
      <<: *environment
      # USER:PASSWORD, from the shell or .env. Without it the pages can be read, and the buttons are off.
      FLOWER_BASIC_AUTH:
    ports:
      - 127.0.0.1:${FLOWER_HOST_PORT:-5555}:5555
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 30s

volumes:
  postgres:
  redis:
  files:
