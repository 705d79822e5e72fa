-- Enqueues an event every second, until psql is stopped.
SELECT outbox_enqueue('order', id::text, 'order.placed', jsonb_build_object('id', id, 'at', now()))
FROM txid_current() AS id
\watch 1
