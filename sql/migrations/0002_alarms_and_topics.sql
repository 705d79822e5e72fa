ALTER TABLE outboxd.pipeline
    ADD alarms           jsonb NOT NULL DEFAULT '[]',  -- what the leader knows to be wrong
    ADD prefixes         text[] NOT NULL DEFAULT '{}', -- of the messages that it relays
    ADD forgotten        text[] NOT NULL DEFAULT '{}', -- outboxes that a configuration may leave out
    ADD transactional_id text,                         -- what the last leader sent under, for the next to fence
    ADD window_floor     pg_lsn,                       -- no replay starts before this, wherever the window's slot stands
    ADD recovery         jsonb,                        -- what `outboxd recover` last staged, for `outboxd verify`
    ADD sequences        jsonb NOT NULL DEFAULT '{}',  -- by table, how far the sequence behind its ids has counted
    ADD table_starts     jsonb;                        -- when each table joined; NULL if version 1 set the pipeline up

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

-- With `columns`, key_values holds the whole row, in which long values outside the key are abridged.
ALTER TABLE outboxd.unmarked
    ADD columns       jsonb,   -- the row's columns when it was written
    ADD key_is_unique boolean, -- key_columns were the table's key
    ADD lsn           pg_lsn,  -- where the row committed
    ADD error         text;    -- why this row could not be marked when others could
CREATE INDEX ON outboxd.unmarked (pipeline, seq) WHERE error IS NOT NULL;
