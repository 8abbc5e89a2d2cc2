#!/bin/sh
# Writes an authority, and a server certificate for localhost that it signed, to the current folder.
set -eu
umask 077
issue() {
    name=$1
    shift
    openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 \
        -keyout "$name.key" -out "$name.crt" "$@"
}
issue ca -subj /CN=authority
issue server -subj /CN=localhost -CA ca.crt -CAkey ca.key \
    -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE
