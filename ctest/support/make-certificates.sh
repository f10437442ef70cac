# shellcheck shell=bash
# For scripts/test: new certificates, which any user can read, in $TEST_CERTIFICATES.
export TEST_CERTIFICATES=$RESULTS/certificates
addresses=DNS:localhost,DNS:store,IP:127.0.0.1,IP:::1,IP:192.0.2.1,IP:192.0.2.2,IP:2001:db8::1
scripts/make-certificates "$TEST_CERTIFICATES" "server=$addresses" "renewed=$addresses" alice elsewhere.example
DAYS=-1 scripts/make-certificates "$TEST_CERTIFICATES" "expired=$addresses"
scripts/make-certificates "$TEST_CERTIFICATES/other" "server=$addresses"
chmod a+x "$RESULTS"
chmod -R a+rX "$TEST_CERTIFICATES"
