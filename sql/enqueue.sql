-- Adds an event to the standard table (outbox.sql) in the caller's transaction, and returns its id.
CREATE FUNCTION outbox_enqueue(
    aggregate_type text, aggregate_id text, event_type text, payload jsonb, headers jsonb DEFAULT NULL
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
    INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload, headers, created_at)
    VALUES (event_id, aggregate_type, aggregate_id, event_type, payload, headers, clock_timestamp());
    RETURN event_id;
END
$$;
