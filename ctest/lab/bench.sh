# shellcheck shell=bash
# The benchmark runs each kind of its work over verbs. Its counts are judged, but no speed.
. ctest/support/lib.sh
rows=(push-pull-4k pool-register-4k count-small-sends count-large-copies)

bench/run --address "$LAB_IP" --rounds 1 --seconds 0.05 --output "$TMPDIR" "${rows[@]}" >"$TMPDIR/out"
for row in "${rows[@]}"; do contains "$TMPDIR/out" "^\| .$row. .*[0-9]"; done
refuses grep missed "$TMPDIR/out"
