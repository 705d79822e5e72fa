-- Copies of rows that became due without an insert, such as scheduled ones. Each entry counts as a transaction
-- in the log, and stays for as long as the replay window reaches it.
CREATE TABLE outboxd.swept (
    pipeline text NOT NULL REFERENCES outboxd.pipeline ON DELETE CASCADE,
    seq      bigint GENERATED ALWAYS AS IDENTITY,
    outbox   text NOT NULL,
    columns  jsonb NOT NULL,
    tuples   bytea NOT NULL, -- as in outboxd.backfill
    xid      xid8 NOT NULL DEFAULT pg_current_xact_id(),
    -- These are set just before the commit. The LSN is odd, so that no real commit has it.
    timeline bigint,
    lsn      pg_lsn,
    swept_at timestamptz,
    PRIMARY KEY (pipeline, seq)
);
ALTER TABLE outboxd.swept ALTER tuples SET STORAGE EXTERNAL;
CREATE INDEX ON outboxd.swept (pipeline, lsn);

ALTER TABLE outboxd.parked ADD key_columns text[]; -- those that row_key has the values of
