# shellcheck shell=bash
# The extensions keep their symbol versions, prototypes and constants.
. ctest/support/lib.sh
scripts/abi check "$LIBRDMARPC"

# The check notices a changed prototype, and `add` does not hide it.
cp --parents scripts/abi build/extensions.abi include/rdmarpc.h "$TMPDIR"
cd "$TMPDIR"
sed -i 's/rdma_buf_alloc(size_t/rdma_buf_alloc(int/' include/rdmarpc.h
refuses scripts/abi add "$LIBRDMARPC" 2>out
contains out 'rdma_buf_alloc \(size_t\)'
