# shellcheck shell=bash
# Many mounts of the NFS example that all move 1 MiB at a time. The script sets $mounts and $blocks.
. ctest/support/lib.sh
. ctest/support/nfs.sh

: "${mounts:?}" "${blocks:?}"
block=$((1 << 20))
cp "$LIBRDMARPC" "$BIN/examples/nfs/nfs-server" "$TMPDIR"
cd "$TMPDIR"
chown 65534 "$served"
add_aliases "$mounts"

# Each mount's data begins at another offset, so that none can pass for another's.
length=$((blocks * block)) stride=4099
head -c $((length + mounts * stride)) /dev/urandom >random

# on_all FUNCTION: calls it with the number of each mount, all at once.
on_all() {
  local n job jobs=()
  for n in "${!aliases[@]}"; do
    "$1" "$n" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done
  echo "$SECONDS s: $1"
}

attach() { mount_softly "${aliases[$1]}" "$mnt/$1" rsize=$block,wsize=$block; }

write() {
  dd if=random of="$mnt/$1/file$1" bs=$block count="$blocks" skip=$(($1 * stride)) \
    iflag=skip_bytes oflag=direct status=none
}

read_back() { dd if="$mnt/$1/file$1" of="back$1" bs=$block count="$blocks" iflag=direct status=none; }

compare() { cmp -i $(($1 * stride)):0 -n $length random "back$1"; }

all_started() { (($(cat /proc/[0-9]*/comm | grep -cx dd) == mounts)); }

# together FUNCTION: starting a program takes a guest longer than a call does, so the server is
# stopped until every dd waits for it.
together() {
  kill -STOP "$server"
  on_all "$1" &
  eventually all_started
  kill -CONT "$server"
  wait $!
}

# whole_calls PROCEDURE: on each mount, one call for each block, sent once and with no error.
whole_calls() {
  local found
  found=$(awk -v name="$1:" '$1 == name { print $2, $3, $4, $10 }' /proc/self/mountstats | sort | uniq -c)
  [[ $found =~ ^\ *$mounts\ $blocks\ $blocks\ 0\ 0$ ]] ||
    fail "$1: mounts, calls, transmissions, timeouts and errors: $found"
}

mount_all() {
  server=$(example_pid)
  for n in "${!aliases[@]}"; do echo "$mnt/$n"; done | xargs mkdir -p
  on_all attach
  (($(accepted_connections) == mounts)) || fail "there should be $mounts connections: $(rdma resource show cm_id)"
}
