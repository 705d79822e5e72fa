CREATE SCHEMA IF NOT EXISTS load;
CREATE SEQUENCE IF NOT EXISTS load.rank;

-- Commits and rolls back with the events, and stays when they are deleted.
CREATE TABLE IF NOT EXISTS load.ledger (id uuid, key text, rank bigint);

-- Makes rows for the outbox and enters them in the ledger. Each key is locked until the commit
-- before it is given a rank, so ranks and `created_at` rise in that key's commit order.
-- Rows that will be rolled back need no order, and so no lock.
CREATE OR REPLACE FUNCTION load.events(
    topics text[], keys int, seed bigint, events int, padding int, doomed bool
) RETURNS TABLE (
    id uuid, aggregate_type text, aggregate_id text, event_type text, payload jsonb, created_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    chosen int[] := ARRAY(SELECT (hashint8(seed + n) & 2147483647) % keys FROM generate_series(1, events) n);
    locked_at timestamptz;
BEGIN
    IF NOT doomed THEN
        -- Taking the transaction id first lets id order differ from commit order.
        PERFORM pg_current_xact_id();
        PERFORM pg_advisory_xact_lock(1, lane)
        FROM (SELECT DISTINCT k % 256 AS lane FROM unnest(chosen) k ORDER BY 1) lanes;
    END IF;
    locked_at := clock_timestamp();
    RETURN QUERY
    WITH new AS MATERIALIZED (
        SELECT gen_random_uuid() AS id, 'key-' || k AS key, topics[1 + k % cardinality(topics)] AS topic,
               nextval('load.rank') AS rank, n
        FROM unnest(chosen) WITH ORDINALITY chosen (k, n)
    ), entered AS (
        INSERT INTO load.ledger SELECT new.id, new.topic || ' ' || new.key, new.rank FROM new
    )
    SELECT new.id, 'load', new.key, new.topic,
           jsonb_build_object('rank', new.rank, 'padding', repeat('x', padding)),
           locked_at + new.n * interval '1 microsecond'
    FROM new;
END $$;
