# shellcheck shell=bash
# Some of the last release's programs, and its example, run on today's library over verbs.
# time-limit: 600
. ctest/support/last-release.sh
. ctest/support/file-example.sh

for source in rpc/{asynchronous,buffers,upgrade,workers}.c; do
  device_sends 1 release_tests "$source"
done

echo "$SECONDS s: the example"
use_todays_library "$release_bin"/examples/{relinked,zerocopy}/file-{client,server}
BIN=$release_bin
head -c 2000001 /dev/urandom >"$TMPDIR/file"
start_server zerocopy
for way in relinked zerocopy; do
  device_sends 900 round_trip "$TMPDIR/file" $way "$TEST_HOST"
done
stop_server
