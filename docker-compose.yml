# Kafka, Redis, one worker and the API. Ports are published on loopback only.
name: goalstream

x-goalstream: &goalstream
  build:
    context: .
    dockerfile: deploy/Dockerfile
  environment:
    GOALSTREAM_KAFKA: kafka:19092
    GOALSTREAM_REDIS: redis://redis:6379/0

x-after-topics: &after-topics
  restart: unless-stopped
  depends_on:
    topics:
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
    command: ["redis-server", "--appendonly", "yes", "--maxmemory-policy", "noeviction"]
    volumes: ["redis:/data"]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 5s
      retries: 12

  topics:
    <<: *goalstream
    command: ["topics", "create"]
    depends_on:
      kafka:
        condition: service_healthy

  worker:
    <<: [*goalstream, *after-topics]
    command: ["worker"]
    stop_grace_period: 30s

  api:
    <<: [*goalstream, *after-topics]
    command: ["serve", "--host", "0.0.0.0"]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s

volumes:
  kafka:
  redis:
