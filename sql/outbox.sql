-- The standard outbox table. Insert a row in the transaction that makes the change it announces.
CREATE TABLE outbox (
    id             uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    aggregate_type text NOT NULL,
    aggregate_id   text NOT NULL,  -- the Kafka key: events that share it stay in order
    event_type     text NOT NULL,  -- the Kafka topic
    payload        jsonb,          -- NULL is sent as a tombstone
    headers        jsonb,          -- an object, such as {"traceparent": "..."}
    created_at     timestamptz NOT NULL DEFAULT now(),
    published_at   timestamptz,
    deliver_at     timestamptz     -- the event waits until then; NULL sends it at once
);

CREATE INDEX outbox_pending ON outbox (deliver_at, created_at) WHERE published_at IS NULL;
