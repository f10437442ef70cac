# shellcheck shell=bash
# Shared by scripts/test and scripts/test-cases. A test's name is its path below ctest/, followed
# for ctest/rpc by a colon and the transport, and then by ":valgrind" in that stage, ":siw" on
# Soft-iWARP, ":tls", or the name of an adapter. Each has a directory below $RESULTS.
export NATIVE_LIMIT=60 LAB_LIMIT=240

result_dir() { echo "$RESULTS/${1//\//-}"; }

# adapters_on rxe|siw: the profiles of ctest/adapters that run on that device and can carry calls.
adapters_on() {
  sed -n "/\"efa\"/d; s/.*\.name = \"\(.*\)\", \.device = \"$1\".*/\1/p" ctest/adapters/profiles.c
}

# time_limit NAME DEFAULT: a file can raise its limit, not lower it.
time_limit() {
  local asked
  asked=$(grep -m1 -oP 'time-limit: \K\d+' "ctest/${1%%:*}") || true
  echo $((asked > $2 ? asked : $2))
}

# verdict NAME STATUS SECONDS: records and prints it, in one write as tests run side by side.
verdict() {
  local dir word=ok file=passed output=''
  dir=$(result_dir "$1")
  [ "$2" = 0 ] || word=FAIL file=failed
  : >"$dir/$file"
  if [ "$2" != 0 ] || [ -n "${VERBOSE:-}" ]; then
    output=$(tail -n 200 "$dir/log" | tr -d '\0' | sed 's/^/     | /')
  fi
  printf '%-4s %s (%s s)\n%s' $word "$1" "$3" "${output:+$output$'\n'}"
}
