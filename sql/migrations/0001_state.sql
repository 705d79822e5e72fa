-- The relay's state. It lives beside the outbox so that it fails over and is restored with it.
-- Every table has a primary key, in case a FOR ALL TABLES publication covers it.

CREATE TABLE outboxd.migration (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE outboxd.pipeline (
    name                text PRIMARY KEY,
    id                  text NOT NULL,                  -- random; part of every name in Kafka
    ready               boolean NOT NULL DEFAULT false, -- false until the first start has completed
    slot                text NOT NULL,
    slot_adopted        boolean NOT NULL,
    publication         text NOT NULL,
    publication_adopted boolean NOT NULL,
    next_publication    jsonb,                          -- a move to another publication, once the slot gets there
    fingerprint         jsonb NOT NULL DEFAULT 'null',  -- the tables and publication, as last seen intact
    system_id           text NOT NULL DEFAULT '',
    timeline            bigint NOT NULL DEFAULT 0,
    lsn                 pg_lsn NOT NULL DEFAULT '0/0',  -- transactions that committed below it are done
    ordinal             bigint NOT NULL DEFAULT 0,      -- and so many events of the one that committed at it
    backfill_done       bigint NOT NULL DEFAULT 0,
    backfill_total      bigint NOT NULL DEFAULT 0,
    parked_through      bigint NOT NULL DEFAULT 0,      -- the last parked seq that this position covers
    stored_at           timestamptz NOT NULL DEFAULT now(),
    stored_by           bigint NOT NULL DEFAULT 0,      -- the term that stored this position
    term                bigint NOT NULL DEFAULT 0,      -- random; only the leader that holds it may write
    leader              text,
    leader_pid          integer,                        -- the backend through which it writes
    trouble             text,                           -- why the relay last had to stop or reconnect
    trouble_at          timestamptz,
    gap                 text                            -- set until `outboxd recover` has run
);

CREATE TABLE outboxd.checkpoint (
    pipeline    text NOT NULL REFERENCES outboxd.pipeline ON DELETE CASCADE,
    seq         bigint GENERATED ALWAYS AS IDENTITY,
    stored_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    system_id   text NOT NULL,
    timeline    bigint NOT NULL,
    lsn         pg_lsn NOT NULL,
    ordinal     bigint NOT NULL,
    -- A transaction that commits at or past sample_lsn has an id at or above sample_xmin.
    sample_xmin xid8 NOT NULL,
    sample_lsn  pg_lsn NOT NULL,
    PRIMARY KEY (pipeline, seq)
);

-- Rows copied from a snapshot and still to be sent, numbered from first_row up to but excluding end_row.
CREATE TABLE outboxd.backfill (
    pipeline  text NOT NULL REFERENCES outboxd.pipeline ON DELETE CASCADE,
    first_row bigint NOT NULL,
    end_row   bigint NOT NULL,
    outbox    text NOT NULL,
    columns   jsonb NOT NULL,
    tuples    bytea NOT NULL, -- pgoutput TupleData, back to back, in one LZ4 block behind its length
    PRIMARY KEY (pipeline, end_row)
);
ALTER TABLE outboxd.backfill ALTER tuples SET STORAGE EXTERNAL;

-- Delivered rows whose after_publish step is still owed.
CREATE TABLE outboxd.unmarked (
    pipeline    text NOT NULL REFERENCES outboxd.pipeline ON DELETE CASCADE,
    seq         bigint GENERATED ALWAYS AS IDENTITY,
    outbox      text NOT NULL,
    key_columns text[] NOT NULL,
    key_values  bytea NOT NULL, -- pgoutput TupleData
    xid         xid8,           -- the inserting transaction, which may not be visible yet
    attempts    integer NOT NULL DEFAULT 0,
    due_at      timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (pipeline, seq)
);
CREATE INDEX ON outboxd.unmarked (pipeline, due_at);

CREATE TABLE outboxd.parked (
    pipeline       text NOT NULL REFERENCES outboxd.pipeline ON DELETE CASCADE,
    seq            bigint NOT NULL,
    parked_at      timestamptz NOT NULL DEFAULT now(),
    outbox         text NOT NULL,
    event_id       bytea,
    topic          text,           -- NULL: no valid topic
    key            bytea,
    cause          text NOT NULL,  -- refused, topic, held or queued
    reason         text NOT NULL,
    place          jsonb NOT NULL, -- where in the log or the backfill the event stood
    position       text,           -- its outboxd-position header
    row_key        text[],         -- the outbox row's key, if its table has one
    columns        jsonb NOT NULL,
    tuple          bytea NOT NULL, -- the whole row, as pgoutput TupleData
    request        text CHECK (request IN ('retry', 'drop')),
    requested_by   text,
    requested_at   timestamptz,
    request_reason text,
    PRIMARY KEY (pipeline, seq)
);
CREATE INDEX ON outboxd.parked (pipeline) WHERE request IS NOT NULL;
CREATE INDEX ON outboxd.parked USING hash (row_key);

CREATE TABLE outboxd.dropped (
    LIKE outboxd.parked,
    dropped_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (pipeline, seq),
    FOREIGN KEY (pipeline) REFERENCES outboxd.pipeline ON DELETE CASCADE
);

-- While a row stands here, the leader parks the events of its topics instead of sending them.
CREATE TABLE outboxd.hold (
    pipeline     text NOT NULL REFERENCES outboxd.pipeline ON DELETE CASCADE,
    seq          bigint GENERATED ALWAYS AS IDENTITY,
    topics       text[], -- NULL: every topic
    reason       text NOT NULL,
    replay       jsonb,  -- what has to be replayed before it may go; NULL: nothing
    requested_at timestamptz NOT NULL DEFAULT now(),
    lsn          pg_lsn, -- set by the leader: it sends nothing past this position to those topics
    ordinal      bigint,
    PRIMARY KEY (pipeline, seq)
);
