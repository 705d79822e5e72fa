-- A role with only the rights that the relay needs. As a superuser, in the outbox's database:
--
--     psql "$ADMIN_URL" -v role=outboxd -v table=public.outbox -v name=orders -f sql/role.sql
--
-- `name` is the one in outboxd.toml. Each variable may be left out for its default below.
-- Then give the role a password with \password, or a client certificate.
\set ON_ERROR_STOP on
\if :{?role}
\else
    \set role outboxd
\endif
\if :{?table}
\else
    \set table public.outbox
\endif
\if :{?name}
\else
    SELECT left(lower(regexp_replace('outboxd_' || current_database(), '[^A-Za-z0-9]', '_', 'g')), 50) AS name \gset
\endif
SELECT relnamespace::regnamespace AS schema FROM pg_class WHERE oid = :'table'::regclass \gset

BEGIN;

-- On RDS and Aurora, leave out REPLICATION and grant the role rds_replication instead.
CREATE ROLE :"role" LOGIN REPLICATION;
-- Only recover makes temporary tables.
GRANT CONNECT, TEMPORARY ON DATABASE :"DBNAME" TO :"role";

-- The relay owns its state, so that it can create and upgrade it.
CREATE SCHEMA outboxd AUTHORIZATION :"role";

-- For backfill, verify and recover.
GRANT USAGE ON SCHEMA :schema TO :"role";
GRANT SELECT ON :table TO :"role";

-- Only for after_publish and prune. Name the columns that after_publish sets; deleting locks its
-- rows first, which takes UPDATE on any one column.
GRANT UPDATE (published_at), DELETE ON :table TO :"role";

-- Only a table's owner can publish it, so the relay adopts this publication.
CREATE PUBLICATION :"name" FOR TABLE :table WITH (publish = 'insert', publish_via_partition_root = true);

COMMIT;
