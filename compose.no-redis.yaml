# The same stack with no Redis. Steps, events and remote control all go through PostgreSQL.
#
#   docker compose -f compose.yaml -f compose.no-redis.yaml up --build --detach

x-no-broker: &no-broker
  environment:
    CELERY_BROKER_URL: batch://
    BATCH_MODE: database

services:
  # A service with a profile starts only when that is asked for.
  redis:
    profiles: [redis]
  worker: *no-broker
  flower: *no-broker
