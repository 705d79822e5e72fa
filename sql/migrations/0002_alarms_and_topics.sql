ALTER TABLE outboxd.pipeline
    ADD alarms   jsonb NOT NULL DEFAULT '[]', -- what the leader knows to be wrong
    ADD prefixes text[];                      -- of the messages that it relays; NULL until a relay has said

ALTER TABLE outboxd.pipeline
    ADD window_floor pg_lsn,                      -- no replay starts before this, wherever the window's slot stands
    ADD recovery     jsonb,                       -- what `outboxd recover` last staged, for `outboxd verify`
    ADD sequences    jsonb NOT NULL DEFAULT '{}'; -- by table, how far the sequence behind its ids has counted
