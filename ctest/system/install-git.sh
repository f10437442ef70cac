# shellcheck shell=bash
# `make install` in a clone from a git URL, outside the checkout, and `make uninstall`.
# time-limit: 600
. ctest/support/installed.sh
checkout=$PWD clone=$TMPDIR/clone prefix=$TMPDIR/prefix

# A repository of the files as they are now, committed or not.
in_origin() { git --git-dir="$TMPDIR/origin.git" --work-tree="$checkout" "$@"; }
git init --quiet --bare --initial-branch=main "$TMPDIR/origin.git"
in_origin add --all
in_origin -c user.name=test -c user.email=test@localhost commit --quiet --message=Test
git clone --quiet "file://$TMPDIR/origin.git" "$clone"
cd "$clone"

# Compiling the same sources again would take minutes. So the clone gets the checkout's times and a
# private view of its build, and cargo builds again only if a file that it used is missing or newer.
git ls-tree -rtz --name-only HEAD | xargs -0 -I{} touch -r "$checkout/{}" {}
mkdir target "$TMPDIR"/{upper,work}
mount -t overlay overlay -o "lowerdir=$checkout/target,upperdir=$TMPDIR/upper,workdir=$TMPDIR/work" target
export CARGO_NET_OFFLINE=true
unset SUDO_USER

make -s install PREFIX="$prefix" LIBDIR="$prefix/lib64" LDCONFIG=true
staged=(DESTDIR="$TMPDIR/staged here" PREFIX='/opt/r & d')
make -s install "${staged[@]}"
cd "$TMPDIR"

export PKG_CONFIG_PATH=$prefix/lib64/pkgconfig LD_LIBRARY_PATH=$prefix/lib64
PATH=$prefix/bin:$PATH
check_installation "$prefix/lib64"
contains "$prefix/share/man/man3/rdmarpc_wait.3" rdmarpc_wait
unset LD_LIBRARY_PATH

# DESTDIR stays out of the files, and the tree works where it lies, spaces and all.
tree="$TMPDIR/staged here/opt/r & d"
refuses grep staged "$tree/lib/pkgconfig/rdmarpc.pc"
copies_by_shm "$BIN/examples/stock" "$tree/bin/rdmarpc" run

make -s -C "$clone" uninstall PREFIX="$prefix" LIBDIR="$prefix/lib64" LDCONFIG=true
make -s -C "$clone" uninstall "${staged[@]}"
[ -z "$(find "$prefix" "$TMPDIR/staged here" ! -type d)" ]
