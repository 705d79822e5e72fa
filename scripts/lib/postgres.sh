# shellcheck shell=bash disable=SC2154 # $cache comes from common.sh
# Finds or installs Postgres, and sets up a data folder.

machine_postgres() {
  local initdb
  initdb=$(printf '%s\n' /usr/lib/postgresql/*/bin/initdb | sort -V | tail -n 1)
  [[ -x $initdb ]] || initdb=$(command -v initdb) || return
  dirname "$(realpath "$initdb")"
}

# Prints the folder of the Postgres binaries.
postgres_bin() {
  if [[ -n ${OUTBOXD_PG_BIN:-} ]]; then
    [[ -x $OUTBOXD_PG_BIN/initdb ]] || die "OUTBOXD_PG_BIN: there is no initdb in $OUTBOXD_PG_BIN"
    echo "$OUTBOXD_PG_BIN"
  elif [[ -z ${OUTBOXD_PG_VERSION:-} ]]; then
    machine_postgres || { apt_install postgresql && machine_postgres; }
  elif [[ ! $OUTBOXD_PG_VERSION =~ ^[0-9]+$ ]]; then
    die "OUTBOXD_PG_VERSION must be a major version, such as 18"
  elif [[ -x /usr/lib/postgresql/$OUTBOXD_PG_VERSION/bin/initdb ]]; then
    echo "/usr/lib/postgresql/$OUTBOXD_PG_VERSION/bin"
  else
    cached "postgres-$OUTBOXD_PG_VERSION" from_conda_forge "postgresql=$OUTBOXD_PG_VERSION"
    echo "$cache/postgres-$OUTBOXD_PG_VERSION/bin"
  fi
}

# postgres_exec PROGRAM [ARG...]: becomes a Postgres program. These refuse to run as root.
postgres_exec() {
  local bin as_owner=()
  bin=$(postgres_bin)
  if ((EUID == 0)); then
    as_owner=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups --pdeathsig keep)
    cd /
  fi
  exec "${as_owner[@]}" "$bin/$1" "${@:2}"
}

# postgres_init DIR PORT [PRIMARY_URL]: makes DIR/data, as a new cluster or as a standby.
postgres_init() {
  local dir=$1 port=$2 primary=${3:-}
  mkdir -p "$dir"
  if ((EUID == 0)); then chown nobody "$dir"; fi
  if [[ -n $primary ]]; then
    (postgres_exec pg_basebackup --dbname "$primary" --pgdata "$dir/data" \
      --write-recovery-conf --checkpoint fast --no-sync)
  else
    (postgres_exec initdb --pgdata "$dir/data" --username postgres --auth trust \
      --encoding UTF8 --locale C --no-sync >/dev/null)
    postgres_settings >>"$dir/data/postgresql.conf"
  fi
  printf "port = %s\nunix_socket_directories = '%s'\n" "$port" "$dir" >>"$dir/data/postgresql.conf"
}

postgres_settings() {
  cat <<END
listen_addresses = '127.0.0.1'
wal_level = logical
max_connections = 400
max_replication_slots = 200
max_wal_senders = 200
max_prepared_transactions = 20
END
  if [[ -n ${OUTBOXD_FULL_SPEED:-} ]]; then
    printf '%s\n' 'shared_buffers = 1GB' 'max_wal_size = 16GB' 'checkpoint_timeout = 1h'
  else
    # Tests crash Postgres, never the machine, so the page cache is durable enough.
    printf '%s\n' 'fsync = off' 'jit = off'
  fi
}
