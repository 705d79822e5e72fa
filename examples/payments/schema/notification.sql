-- Nothing but the inbox keeps a payment from being announced twice.
CREATE TABLE notifications (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    payment_id uuid NOT NULL,
    message    text NOT NULL,
    trace_id   text NOT NULL
);
