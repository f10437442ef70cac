# shellcheck shell=bash
# The NFS example takes each caller's identity around its call, while Linux's users share a mount
# over RDMA and another connection arrives.
. ctest/support/lib.sh
. ctest/support/nfs.sh

alice=1001 bob=1002 team=1500 nobody=65534 size=$((1 << 20))
late=/run/late
mkdir $late
add_aliases 1
cp "$BIN/examples/nfs/nfs-server" "$TMPDIR"
cd "$TMPDIR"
export LC_ALL=C
for user in $alice $bob; do head -c $size /dev/urandom >"data$user"; done
umask 077

# as USER COMMAND...: Alice alone is in the team.
as() {
  setpriv --reuid "$1" --regid $(($1 + 1000)) --groups $(($1 == alice ? team : 1600)) "${@:2}"
}

# denied COMMAND...
denied() {
  local said
  if said=$("$@" 2>&1 >/dev/null); then fail "this should have been denied: $*"; fi
  [[ $said == *'Permission denied'* ]] || fail "$*: $said"
}

# owned_by USER:GROUP FILE
owned_by() {
  [ "$(stat -c %u:%g "$2")" = "$1" ] || fail "this should belong to $1: $(ls -ln "$2")"
}

# copies USER FILE: the user writes its data there, and reads it back.
copies() {
  as "$1" dd if="data$1" of="$2" bs=256K oflag=direct status=none
  as "$1" dd if="$2" bs=$size iflag=direct status=none | cmp "data$1"
}

side_by_side() {
  local user packets
  packets=$(rdma_counter sent_pkts)
  copies $alice "$mnt/own$alice" &
  copies $bob "$mnt/own$bob"
  wait $!
  (($(rdma_counter sent_pkts) - packets >= $(packets_for $((4 * size))))) || fail "RDMA did not carry the data"
  for user in $alice $bob; do
    owned_by "$user:$((user + 1000))" "$served/own$user"
    cmp "data$user" "$served/own$user"
    denied as $((alice + bob - user)) cat "$mnt/own$user"
  done
  denied as $bob tee -a "$mnt/own$alice"
}

# stream USER: reads a hole that only this user may read, until the file is cut short.
stream() {
  as "$1" dd if="$mnt/hole$1" of=/dev/null bs=16K iflag=direct status=none
}

# is_reading USER
is_reading() { [ "$(stat -c %X "$served/hole$1")" != 0 ]; }

late_arrival() {
  local user job streams=()
  truncate -s 1T "$served"/hole{$alice,$bob}
  touch -ad @0 "$served"/hole*
  for user in $alice $bob; do
    chown "$user" "$served/hole$user"
    stream "$user" &
    streams+=($!)
  done
  for user in $alice $bob; do eventually is_reading "$user"; done
  mount_softly "${aliases[0]}" $late sec=none
  truncate -s 0 "$served"/hole*
  for job in "${streams[@]}"; do wait "$job"; done
  # On a mount without credentials, Alice is nobody.
  copies $alice $late/anonymous
  owned_by $nobody:$nobody "$served/anonymous"
  denied as $alice cat "$late/own$alice"
}

groups_and_root() {
  install -d -g $team -m 770 "$served/team"
  install -m 660 /dev/null "$served/roots"
  as $alice touch "$mnt/team/file"
  denied as $bob cat "$mnt/team/file"
  denied cat "$mnt/roots"
  : >"$mnt/squashed"
  owned_by $nobody:$nobody "$served/squashed"
}

# The client checks rights only as it opens a file, so what follows is up to the server.
open_files() {
  local reading writing
  install -d -o $nobody "$served/home"
  exec {writing}>"$mnt/home/file"
  exec {reading}<"$mnt/home/file"
  chmod 0 "$mnt/home/file" "$mnt/home"
  # The server must find the file again, beneath a directory that is closed to the caller.
  mv "$served/home" "$served/moved"
  dd if="data$bob" bs=$size seek=1 conv=fsync status=none 1>&$writing
  dd bs=$size skip=1 count=1 iflag=direct status=none <&$reading | cmp "data$bob"
  chown $alice "$served/moved/file"
  denied dd bs=$size count=1 iflag=direct status=none <&$reading
  refuses dd if="data$alice" bs=$size oflag=direct status=none 1>&$writing 2>log
  contains log 'Permission denied'
  exec {writing}>&- {reading}<&-
}

# A writer that is not the owner may truncate, and commit what it cannot read.
drop_box() {
  install -o $alice -m 622 "data$alice" "$served/box"
  as $bob dd if="data$bob" of="$mnt/box" bs=64K count=8 conv=fsync status=none
  head -c 512K "data$bob" | cmp "$served/box"
}

# is_itself PID: all of its threads have this script's identity.
is_itself() {
  [ "$(grep -hE '^(Uid|Gid|Groups):' "/proc/$1"/task/*/status | sort -u)" = \
    "$(grep -E '^(Uid|Gid|Groups):' /proc/$$/status | sort)" ]
}

check() {
  local server
  chmod 1777 "$served"
  serve_example "$LAB_IP" -c
  server=$(example_pid)
  mount_softly "$LAB_IP" "$mnt"
  side_by_side
  late_arrival
  groups_and_root
  open_files
  drop_box
  eventually is_itself "$server"
  mounts_connected_once 2
  (($(accepted_connections) == 2)) || fail "there should be two connections: $(rdma resource show cm_id)"
  umount -in "$mnt" $late
  kill "$server"
  eventually test ! -e "/proc/$server"
  rm -r "${served:?}"/*
  kernel_logged_no_error
}

refuses as $alice ./nfs-server -c "$served" "$LAB_IP" 2>log
contains log 'needs root'

echo "without workers"
check
echo "with workers"
RDMARPC_THREADS=4 check
