# A playground: Postgres, Kafka, the relay, and a writer that enqueues an event every second.
# `docker compose down --volumes` removes it with its data.
name: outboxd

x-database: &database
  DATABASE_URL: postgres://postgres:playground@postgres/postgres

services:
  postgres:
    image: postgres:17
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=4GB]
    environment:
      POSTGRES_PASSWORD: playground
    volumes:
      - ./sql/outbox.sql:/docker-entrypoint-initdb.d/1-outbox.sql:ro
      - ./sql/enqueue.sql:/docker-entrypoint-initdb.d/2-enqueue.sql:ro
    healthcheck:
      # Over TCP, because the image first runs its scripts on a server that has only a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 30

  kafka:
    # Unconfigured, it advertises localhost, which other containers cannot reach.
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 10s
      retries: 12

  relay:
    build: .
    environment:
      <<: *database
      KAFKA_BROKERS: kafka:9092
    volumes:
      - ./deploy/compose/outboxd.toml:/etc/outboxd/outboxd.toml:ro
    ports:
      - 127.0.0.1:9464:9464
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 60s
    depends_on:
      postgres: { condition: service_healthy }
      kafka: { condition: service_healthy }

  writer:
    image: postgres:17
    command: [sh, -c, 'exec psql --quiet --tuples-only --no-align --file /writer.sql "$$DATABASE_URL"']
    environment: *database
    volumes:
      - ./deploy/compose/writer.sql:/writer.sql:ro
    depends_on:
      postgres: { condition: service_healthy }
