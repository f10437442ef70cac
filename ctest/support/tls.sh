# shellcheck shell=bash
# For tests of the TLS settings.
certificates=$TEST_CERTIFICATES

# with_tls MODE NAME COMMAND...: with the certificate NAME, and the tests' authority.
with_tls() {
  RDMARPC_TLS=$1 RDMARPC_TLS_CERT=$certificates/$2.pem RDMARPC_TLS_KEY=$certificates/$2.key \
    RDMARPC_TLS_CA=$certificates/ca.pem "${@:3}"
}
