# One image for the workers and Flower. Build it from the root: docker build -f workers/Dockerfile .
FROM python:3.11-slim

COPY pyproject.toml README.md /src/
COPY batch_celery /src/batch_celery
RUN pip install --no-cache-dir "/src[postgres,redis,excel,flower]"

# A new volume takes its owner from this folder.
RUN useradd --uid 10001 --create-home batch && install -d -o batch -g batch /data

COPY workers /app/workers
RUN chmod -R a+rX /app
ENV PYTHONPATH=/app PYTHONUNBUFFERED=1

USER 10001
WORKDIR /data
CMD ["celery", "-A", "workers", "worker", "--loglevel=INFO"]
