CREATE TABLE payments (
    id              uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    idempotency_key text NOT NULL UNIQUE,
    payer           text NOT NULL,
    payee           text NOT NULL,
    cents           bigint NOT NULL CHECK (cents > 0),
    state           text NOT NULL DEFAULT 'pending'
                    CHECK (state IN ('pending', 'settled', 'rejected', 'compensated')),
    reason          text
);
