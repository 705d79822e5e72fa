ALTER TABLE outboxd.pipeline
    ADD alarms           jsonb NOT NULL DEFAULT '[]',  -- what the leader knows to be wrong
    ADD prefixes         text[] NOT NULL DEFAULT '{}', -- of the messages that it relays
    ADD forgotten        text[] NOT NULL DEFAULT '{}', -- outboxes that a configuration may leave out
    ADD transactional_id text;                         -- what the last leader sent under, for the next to fence

-- The topics that events have gone to, as they were then.
CREATE TABLE outboxd.topic (
    pipeline   text NOT NULL REFERENCES outboxd.pipeline ON DELETE CASCADE,
    name       text NOT NULL,
    id         text,             -- Kafka's; NULL from a broker that gives none
    partitions integer NOT NULL,
    compacted  boolean,
    on_demand  boolean NOT NULL, -- the broker created it at the relay's request
    fault      text,             -- set while it is deleted, or another topic has its name
    PRIMARY KEY (pipeline, name)
);
CREATE INDEX ON outboxd.topic (pipeline) WHERE fault IS NOT NULL;

ALTER TABLE outboxd.pipeline
    ADD window_floor pg_lsn,                      -- no replay starts before this, wherever the window's slot stands
    ADD recovery     jsonb,                       -- what `outboxd recover` last staged, for `outboxd verify`
    ADD sequences    jsonb NOT NULL DEFAULT '{}'; -- by table, how far the sequence behind its ids has counted
