-- Adds an event to the standard table (outbox.sql) in the caller's transaction, and returns its id.
CREATE FUNCTION outbox_enqueue(
    aggregate_type text, aggregate_id text, event_type text, payload jsonb, headers jsonb DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    event_id uuid := gen_random_uuid();
BEGIN
    IF jsonb_typeof(headers) <> 'object' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'headers must be a JSON object',
            HINT = 'Pass something like {"traceparent": "..."}, or NULL.';
    END IF;
    -- now() stands still in a transaction, which would leave its events unordered in the table.
    IF deliver_at IS NULL THEN
        -- This also works on a table that has no such column.
        INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload, headers, created_at)
        VALUES (event_id, aggregate_type, aggregate_id, event_type, payload, headers, clock_timestamp());
    ELSE
        INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload, headers, created_at, deliver_at)
        VALUES (event_id, aggregate_type, aggregate_id, event_type, payload, headers, clock_timestamp(), deliver_at);
    END IF;
    RETURN event_id;
END
$$;

-- Cancels a scheduled event. Returns false if its time has come, or there is no such event.
CREATE FUNCTION outbox_cancel(event_id uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- The relay passes over a row while it is locked, so from here on it cannot be sent.
    PERFORM FROM outbox WHERE id = event_id FOR UPDATE;
    DELETE FROM outbox WHERE id = event_id AND published_at IS NULL AND deliver_at > clock_timestamp();
    RETURN FOUND;
END
$$;
