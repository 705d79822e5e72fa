CREATE TABLE accounts (
    name  text PRIMARY KEY,
    cents bigint NOT NULL CHECK (cents >= 0)
);

INSERT INTO accounts VALUES ('alice', 100000), ('bob', 100000), ('carol', 0);
