x-feedloom: &feedloom
  build: .
  init: true
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 30s
  tmpfs: [/tmp]
  volumes: ["home:/home/feedloom"]
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    restart: unless-stopped
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      start_period: 5m

  server:
    <<: *feedloom
    command: [serve, --host, 0.0.0.0, --port, "8000", --workers, "2", --no-build]
    environment:
      FEEDLOOM_REDIS: redis://redis:6379/0
      FEEDLOOM_API_KEY: ${FEEDLOOM_API_KEY:?set it to the output of openssl rand -hex 24}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 5m

  worker:
    <<: *feedloom
    command: [worker, --build-every, 10m]
    environment:
      FEEDLOOM_REDIS: redis://redis:6379/0

volumes:
  home:
  redis:
