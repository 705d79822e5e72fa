-- The consumer's side: turns at-least-once delivery into one effect. Load it into the database
-- that the consumer changes.

CREATE TABLE inbox (
    event_id     text,  -- the record's `id` header
    consumer     text,
    processed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (event_id, consumer)
);

CREATE INDEX inbox_age ON inbox (processed_at);

-- True once for each event and consumer. Call it in the transaction that applies the event: a
-- rollback frees the claim, and a rival waits here until it knows which way that went.
CREATE FUNCTION inbox_claim(event_id text, consumer text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO inbox VALUES (event_id, consumer) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END
$$;

CREATE TABLE inbox_versions (
    aggregate_id text,
    consumer     text,
    version      bigint NOT NULL,
    PRIMARY KEY (aggregate_id, consumer)
);

-- True if `version` is the newest that this consumer has seen of the aggregate. The aggregate then
-- stays locked until the transaction ends, so an older version cannot be written over this one.
CREATE FUNCTION inbox_advance(aggregate_id text, consumer text, version bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO inbox_versions AS seen VALUES (aggregate_id, consumer, version)
    ON CONFLICT ON CONSTRAINT inbox_versions_pkey
    DO UPDATE SET version = excluded.version WHERE seen.version < excluded.version;
    RETURN FOUND;
END
$$;

-- Deletes up to `batch` claims whose events can no longer arrive, and returns how many. An event
-- can be replayed until `replay_horizon` has passed, and that copy read for `kafka_retention` more.
CREATE FUNCTION inbox_prune(
    replay_horizon interval, kafka_retention interval DEFAULT '7 days', batch integer DEFAULT 10000
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    pruned bigint;
BEGIN
    IF (replay_horizon >= '24 hours' AND kafka_retention > '0') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'replay_horizon must be at least 24 hours, and kafka_retention more than zero',
            HINT = 'An event that arrives after its claim was pruned takes effect again.';
    END IF;
    DELETE FROM inbox WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM inbox WHERE processed_at < now() - replay_horizon - kafka_retention
        ORDER BY processed_at LIMIT batch
    ));
    GET DIAGNOSTICS pruned = ROW_COUNT;
    RETURN pruned;
END
$$;

-- Events that the Rust client set aside, whole. One with an `error` waits for a person; one without
-- runs as soon as no earlier row shares its consumer, topic and key.
CREATE TABLE inbox_parked (
    seq           bigint GENERATED ALWAYS AS IDENTITY,
    event_id      text,
    consumer      text,
    topic         text NOT NULL,
    key           bytea,
    value         bytea,
    header_names  text[] NOT NULL,
    header_values bytea[] NOT NULL,
    error         text,
    parked_at     timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (event_id, consumer)
);

CREATE INDEX inbox_parked_order ON inbox_parked (consumer, seq);
-- Hashed, since a key can be longer than an index entry.
CREATE INDEX inbox_parked_key ON inbox_parked (consumer, topic, sha256(key), seq);
