# Kafka, Redis, one worker and the API. Ports are published on loopback only.
#   docker compose up -d                   add --profile demo for simulated traffic, Prometheus and Grafana
#   docker compose run --rm keys --show    prints the API's keys, which are made on first use
name: goalstream

x-goalstream: &goalstream
  build:
    context: .
    dockerfile: deploy/Dockerfile
  environment:
    GOALSTREAM_KAFKA: kafka:19092
    GOALSTREAM_REDIS: redis://redis:6379/0
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-after-topics: &after-topics
  restart: unless-stopped
  depends_on:
    topics:
      condition: service_completed_successfully
    keys:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-broker-api-versions.sh", "--bootstrap-server", "localhost:19092"]
      interval: 10s
      timeout: 20s
      retries: 12

  redis:
    image: redis:8
    restart: unless-stopped
    # Every key has an expiry, so any eviction policy would drop live state.
    command: ["redis-server", "--appendonly", "yes", "--maxmemory", "2gb", "--maxmemory-policy", "noeviction"]
    volumes: ["redis:/data"]
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 5s
      retries: 12

  topics:
    <<: *goalstream
    command: ["topics", "create"]
    depends_on:
      kafka:
        condition: service_healthy

  keys:
    <<: *goalstream
    entrypoint: ["python", "/make_keys.py", "/data"]
    command: []
    volumes: ["keys:/data", "./deploy/make_keys.py:/make_keys.py:ro"]

  worker:
    <<: [*goalstream, *after-topics]
    command: ["worker", "--health-port", "8001", "--health-host", "0.0.0.0"]
    stop_grace_period: 30s
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8001/healthz')"]
      interval: 10s
      start_period: 30s

  api:
    <<: [*goalstream, *after-topics]
    command: ["serve", "--host", "0.0.0.0", "--config", "/data/keys.toml"]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["keys:/data:ro"]
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      start_period: 30s

  traffic:
    <<: [*goalstream, *after-topics]
    profiles: [demo]
    command: ["demo", "--send"]
    stop_signal: SIGINT

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [demo]
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - keys:/keys:ro
      - prometheus:/prometheus
    depends_on:
      keys:
        condition: service_completed_successfully
    healthcheck:
      test: ["CMD", "promtool", "check", "healthy"]
      interval: 10s

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [demo]
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Read-only and without accounts, so there is no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/goalstream.json
    volumes: ["./deploy/grafana:/etc/grafana/provisioning:ro"]
    healthcheck:
      test: ["CMD", "wget", "-q", "--spider", "http://127.0.0.1:3000/api/health"]
      interval: 10s

volumes:
  kafka:
  redis:
  keys:
  prometheus:
