# shellcheck shell=bash
# The benchmark runs each kind of work and reports it. No speed is judged here.
. ctest/support/lib.sh
rows=(null read-4k write-1m-zerocopy read-1m-reused create xdr-listing workers-16 async ucx
  ucx-read-4k ucx-write-1m workers-compute workers-compute-async threads-64-wait paced-5000-server busy-workers file-1m
  tls-null)

bench/run --rounds 1 --seconds 0.01 --output "$TMPDIR" "${rows[@]}" sweep-clients >"$TMPDIR/out"
for row in "${rows[@]}"; do contains "$TMPDIR/out" "^\| .$row. .*[0-9]×"; done
contains "$TMPDIR/native.json" '"p99_us": [0-9]'
contains "$TMPDIR/native.json" '"on_time_percent": [0-9]'
contains "$TMPDIR/native-sweep-clients.svg" '<svg'

# The manual names only rows that exist, and a run fills its own tables and no others.
bench/run --published --list >"$TMPDIR/published"
contains "$TMPDIR/published" '^null '
printf '<!-- begin %s -->\nstale\n<!-- end -->\n' 'native: machine read-4k' 'device: null' >"$TMPDIR/page"
publish() {
  PYTHONPATH=bench python3 -B - "$TMPDIR" <<'PYTHON'
import pathlib, sys, report, suite
there = pathlib.Path(sys.argv[1])
rows = [item for item in suite.native() if isinstance(item, suite.Row)]
report.publish(rows, report.Results.load(there / "native.json"), [there / "page"], there)
PYTHON
}
publish
contains "$TMPDIR/page" '^Measured on '
contains "$TMPDIR/page" '^\| .read-4k. .*[0-9]×'
[ "$(grep -c stale "$TMPDIR/page")" = 1 ]
sed -i s/read-4k/tcp-null/ "$TMPDIR/page"
refuses publish
