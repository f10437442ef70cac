# shellcheck shell=bash
# Uses an installation as a C programmer would, from outside the checkout. pkg-config and the loader
# must have been told where it is, and its command must be on the PATH.
. ctest/support/lib.sh

FILE_PROG=$((0x20000f11))
cp -r examples/file "$TMPDIR/example"
head -c 3000000 /dev/urandom >"$TMPDIR/data"

# copies_by_shm DIRECTORY [LAUNCHER...]: the example that was built there works, and on librdmarpc.
copies_by_shm() {
  local served server
  served=$(mktemp -d)
  "${@:2}" "$1/file-server" "$served" &
  server=$!
  await_service $FILE_PROG 1
  RDMARPC_TRANSPORT=shm RDMARPC_LOG=info "${@:2}" "$1/file-client" "$TEST_HOST" put "$TMPDIR/data" copy \
    2>"$TMPDIR/log"
  contains "$TMPDIR/log" 'client of .*: shm'
  cmp "$TMPDIR/data" "$served/copy"
  kill $server
  wait $server || [ $? = 143 ]
  rpcinfo -d $FILE_PROG 1
}

# with_make NAME VARIABLE...: builds the example in $TMPDIR/NAME.
with_make() {
  mkdir "$TMPDIR/$1"
  make -s -C "$TMPDIR/$1" -f ../example/Makefile CFLAGS=-O0 "${@:2}"
}

# loads PROGRAM DIRECTORY: it gets librdmarpc from there, and no libtirpc.
loads() {
  ldd "$1" >"$TMPDIR/loaded"
  grep -qF "librdmarpc.so.0 => $2/" "$TMPDIR/loaded"
  refuses grep libtirpc "$TMPDIR/loaded"
}

# check_installation LIBDIR
check_installation() {
  with_make by-make RPC=rdmarpc ZEROCOPY=1
  cmake -S "$TMPDIR/example" -B "$TMPDIR/by-cmake" -DRPC=rdmarpc -DZEROCOPY=ON --log-level=WARNING
  cmake --build "$TMPDIR/by-cmake"
  for way in by-make by-cmake; do
    loads "$TMPDIR/$way/file-client" "$1"
    copies_by_shm "$TMPDIR/$way"
  done

  with_make static RPC=rdmarpc ZEROCOPY=1 \
    RPC_LIBS="$(pkg-config --static --libs rdmarpc | sed 's/-lrdmarpc/-l:librdmarpc.a/')"
  ldd "$TMPDIR/static/file-client" >"$TMPDIR/loaded"
  refuses grep -E 'librdmarpc|libtirpc' "$TMPDIR/loaded"
  copies_by_shm "$TMPDIR/static"

  LD_LIBRARY_PATH='' copies_by_shm "$BIN/examples/stock" rdmarpc run
}
