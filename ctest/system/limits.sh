# shellcheck shell=bash
# What works on libtirpc near a limit of the process works here too. time-limit: 120
. ctest/support/lib.sh

for case in server_connections client_connections files after_a_burst address_space long_echo \
  room_for_one_copy brief_clients small_calls_after_a_large_one idle_memory small_stacks; do
  echo "$SECONDS s: $case"
  "$BIN/tools/limits" tcp $case
  LD_PRELOAD=$LIBRDMARPC "$BIN/tools/limits" shm $case
done

for limit in nofile=16 nofile=24 nofile=40 as=$((96 << 20)) as=$((200 << 20)) data=$((64 << 20)) \
  fsize=0 fsize=$((1 << 20)) stack=$((64 << 10)) memlock=0 sigpending=0 msgqueue=0 locks=0; do
  echo "$SECONDS s: $limit"
  for library in '' "$LIBRDMARPC"; do
    prlimit "--$limit" env "LD_PRELOAD=$library" "$BIN/tools/confined" early 2>&1 | cat
  done
done
