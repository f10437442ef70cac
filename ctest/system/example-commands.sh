# shellcheck shell=bash
# The file example's own behaviour: its commands, its errors and its confinement.
. ctest/support/file-example.sh
cd "$TMPDIR"
start_server stock
run() { client stock "$TEST_HOST" "$@"; }

for size in 0 1 1048575 1048576 2097153; do
  head -c $size /dev/urandom >data
  round_trip data stock "$TEST_HOST"
done

# A shorter file replaces a longer one, on either side, under any name.
name=$'-a "b" $c\né'
echo short >small
run put data "$name"
run put small "$name"
cmp small "$served/$name"
run get "$name" back
cmp small back
run stat "$name" >out
contains out '^file, mode 6.., 6 bytes'

mkdir "$served/many"
(cd "$served/many" && seq -f 'entry-%g' 2000 | xargs touch)
for nettype in tcp udp; do
  client stock -t $nettype "$TEST_HOST" list many | sort | cmp - <(seq -f 'entry-%g' 2000 | sort)
done

refuses run get absent small 2>out
contains out 'absent: No such file'
contains small short

ln -s "$TMPDIR" "$served/link"
for name in ../small "$TMPDIR/small" link/small many/../../small; do
  refuses run get "$name" back 2>out
  contains out 'outside the served directory'
  refuses run put data "$name"
  refuses run stat "$name"
done
refuses run list ..
contains small short
