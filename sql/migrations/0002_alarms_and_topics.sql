ALTER TABLE outboxd.pipeline
    ADD alarms   jsonb NOT NULL DEFAULT '[]', -- what the leader knows to be wrong
    ADD prefixes text[];                      -- of the messages that it relays; NULL until a relay has said
