# shellcheck shell=bash
# For tests of installed programs. The script defines `scenario`, which starts daemons with
# `server`, runs their clients with `client` and prints what they say; then it calls
# `in_all_pairings "$@"`.
. ctest/support/lib.sh

server() { LD_PRELOAD=$SERVER_PRELOAD "$@"; }
client() { LD_PRELOAD=$CLIENT_PRELOAD "$@"; }

# fails COMMAND...: a client that must fail. Its message is part of what is compared.
fails() { refuses client "$@" 2>&1; }

# Gives the scenario's daemons an empty directory in place of the system's.
private() { mount -t tmpfs -o mode=755 tmpfs "$1"; }

# Each run has a sandbox of its own, whose rpcbind is preloaded if the servers are. All must print
# what libtirpc's own pair prints, and that is left in $TMPDIR/stock.
in_all_pairings() {
  if [ "${1:-}" = --scenario ]; then
    unset LD_PRELOAD
    cd "$TMPDIR" || exit
    scenario
    exit
  fi
  pairing '' '' auto >"$TMPDIR/stock"
  as_stock "$LIBRDMARPC" '' auto
  as_stock '' "$LIBRDMARPC" auto
  as_stock "$LIBRDMARPC" "$LIBRDMARPC" auto
  as_stock "$LIBRDMARPC" "$LIBRDMARPC" shm
}

pairing() {
  LD_PRELOAD=$1 SERVER_PRELOAD=$1 CLIENT_PRELOAD=$2 RDMARPC_TRANSPORT=$3 \
    scripts/sandbox bash "$0" --scenario
}

as_stock() {
  echo "servers on ${1:-libtirpc}, clients on ${2:-libtirpc}, transport $3"
  pairing "$@" >"$TMPDIR/ours"
  diff -u "$TMPDIR/stock" "$TMPDIR/ours" | head -n 50
}
