# shellcheck shell=bash
# Stock, preloaded and relinked programs serve and call each other, on TCP and UDP.
. ctest/support/file-example.sh
cd "$TMPDIR"
head -c 5000001 /dev/urandom >tcp
head -c 50001 /dev/urandom >udp

for program in "$BIN"/examples/{relinked,zerocopy}/file-{client,server}; do
  ldd "$program" >libraries
  contains libraries 'librdmarpc\.so\.0 => /'
  refuses grep libtirpc libraries
done

ways=(stock preloaded relinked zerocopy)
for serving in "${ways[@]}"; do
  start_server "$serving"
  for calling in "${ways[@]}"; do
    for nettype in tcp udp; do
      echo "$calling client, $serving server, $nettype"
      round_trip $nettype "$calling" -t $nettype "$TEST_HOST"
      [ "$(client "$calling" -t $nettype "$TEST_HOST" list .)" = copy ]
    done
    if [ "$serving" != stock ] && [ "$calling" != stock ]; then
      RDMARPC_LOG=info RDMARPC_TRANSPORT=shm round_trip tcp "$calling" "$TEST_HOST" 2>log
      contains log 'client of .*: shm '
    fi
  done
  stop_server
done
