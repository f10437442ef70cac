# shellcheck shell=bash
# ThreadSanitizer reports nothing in a correct program, and still sees a race. time-limit: 180
. ctest/support/lib.sh

reports=$TMPDIR/reports

# sanitized TRANSPORT WORKERS [MODE]: leaves what the client and the server printed in $reports.
# The sanitizer of GCC 12 cannot start where addresses are as random as newer kernels make them.
sanitized() {
  echo "on $1 with $2 workers ${3:-}"
  RDMARPC_TRANSPORT=$1 RDMARPC_THREADS=$2 TSAN_OPTIONS="halt_on_error=1 atexit_sleep_ms=0" \
    timeout 60 setarch -R "$BIN/tools/sanitized" "${@:3}" >"$reports" 2>&1
}

# is_clean TRANSPORT WORKERS [MODE]
is_clean() {
  if ! sanitized "$@" || [ -s "$reports" ]; then
    cat "$reports"
    fail "the correct program did not run cleanly"
  fi
}

# finds TRANSPORT WORKERS RACE
finds() {
  refuses sanitized "$@"
  contains "$reports" 'SUMMARY: ThreadSanitizer: data race .* in planted_race'
}

for transport in tcp shm; do
  for workers in 0 4; do
    is_clean $transport $workers
    is_clean $transport $workers one-process
  done
  finds $transport 0 race-in-callers
  finds $transport 4 race-in-handlers
done
