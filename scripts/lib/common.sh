# shellcheck shell=bash
# Shared by every script: the cache folder, installing, free ports and waiting.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# Under root, Postgres runs as another user, who cannot read root's home.
if ((EUID == 0)); then
  cache=${OUTBOXD_CACHE:-/var/cache/outboxd}
else
  cache=${OUTBOXD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/outboxd}
fi

# Debian keeps pgbouncer in /usr/sbin, which ordinary users lack.
PATH=$PATH:/usr/sbin

say() { printf '%s\n' "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

have() { command -v "$1" >/dev/null; }

# Prints the comment at the top of the calling script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

apt_install() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  if ((EUID != 0)); then as_root=(sudo "${as_root[@]}"); fi
  if ! have apt-get || ! have "${as_root[0]}"; then
    die "install these Debian packages, or your system's equivalents, and try again: $*"
  fi
  say "installing $*"
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" apt-get install -qq --no-install-recommends "$@" >&2
}

# need COMMAND PACKAGE
need() { have "$1" || apt_install "$2"; }

# cached NAME INSTALLER [ARG...]: calls INSTALLER "$cache/NAME" ARG... until it has succeeded once.
cached() {
  local dir=$cache/$1 installer=$2
  shift 2
  if [[ -e $dir/.complete ]]; then return; fi
  mkdir -p "$cache"
  (
    flock 9
    if [[ -e $dir/.complete ]]; then exit; fi
    say "installing ${dir##*/} into $cache"
    rm -rf "$dir"
    "$installer" "$dir" "$@" >&2 9>&-
    touch "$dir/.complete"
  ) 9>"$dir.lock"
}

from_conda_forge() {
  have micromamba || die "$2 comes from conda-forge: install micromamba and try again"
  micromamba create --quiet --yes --root-prefix "$cache/conda" --prefix "$1" --channel conda-forge "$2"
}

# Unpacked and not installed, since installing the package would start a Prometheus server.
promtool_exec() {
  if have promtool; then exec promtool "$@"; fi
  cached promtool unpack_promtool
  exec "$cache/promtool/usr/bin/promtool" "$@"
}

unpack_promtool() {
  have apt-get || die "install promtool, which comes with Prometheus, and try again"
  # A machine may have no package lists yet. Since Debian 13 it is a package of its own.
  apt-cache show prometheus >/dev/null 2>&1 || apt_install
  local package=prometheus
  if apt-cache show promtool 2>/dev/null | grep '^Filename:' >/dev/null; then package=promtool; fi
  mkdir -p "$1"
  (cd "$1" && apt-get download -qq "$package" && dpkg-deb --extract ./*.deb . && rm ./*.deb)
}

# What it takes to compile the workspace.
need_build_tools() {
  have cargo || die "install Rust from https://rustup.rs and try again"
  local missing=() pair
  for pair in cc:gcc c++:g++ make:make pkg-config:pkg-config; do
    have "${pair%:*}" || missing+=("${pair#*:}")
  done
  for pair in openssl:libssl-dev zlib:zlib1g-dev libcurl:libcurl4-openssl-dev; do
    pkg-config --exists "${pair%:*}" 2>/dev/null || missing+=("${pair#*:}")
  done
  if ((${#missing[@]})); then apt_install "${missing[@]}"; fi
}

# build_driver PROFILE PACKAGE BINARY: builds outboxd and a program that drives it, and prints the
# latter's path. With OUTBOXD_BIN set, outboxd is not built, nor is a driver that lies beside it.
build_driver() {
  local profile=$1 targets=(--package "$2" --bin "$3")
  if [[ -z ${OUTBOXD_BIN:-} ]]; then
    targets+=(--package outboxd --bin outboxd)
  elif [[ -x $(dirname "$OUTBOXD_BIN")/$3 ]]; then
    echo "$(dirname "$OUTBOXD_BIN")/$3"
    return
  else
    profile=dev
  fi
  need_build_tools
  (cd "$root" && cargo build --locked --profile "$profile" "${targets[@]}" >&2)
  echo "${CARGO_TARGET_DIR:-$root/target}/${profile/dev/debug}/$3"
}

listening() { (: <>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# Below the range that outgoing connections use, and the one that tests use.
free_port() {
  local port
  while port=$((10000 + SRANDOM % 10000)) && listening "$port"; do :; done
  echo "$port"
}

# within SECONDS COMMAND...: repeats the command until it succeeds.
within() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.1
  done
}

# Gives this script servers and temporary files of its own, which go when it exits.
private_state() {
  OUTBOXD_SERVICES=$(mktemp -d -t outboxd.XXXXXX)
  export OUTBOXD_SERVICES TMPDIR=$OUTBOXD_SERVICES
  chmod go+x "$TMPDIR"
  trap '"$root/scripts/services" down; [[ -n ${OUTBOXD_KEEP:-} ]] || rm -rf "$OUTBOXD_SERVICES"' EXIT
}

# services_up postgres|kafka: starts that server and exports its address.
services_up() {
  local exports
  exports=$("$root/scripts/services" up "$1") && eval "$exports"
}
