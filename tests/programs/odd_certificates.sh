#!/bin/sh
# Writes more certificates that ca.crt signed, of kinds that libpq takes and a browser would not.
set -eu
umask 077
issue() {
    openssl req -new -nodes -newkey ec -pkeyopt "ec_paramgen_curve:$2" -subj "/CN=$3" -keyout "$1.key" -out "$1.csr"
    printf '%s\n' "$4" >"$1.ext"
    openssl x509 -req -days 2 -in "$1.csr" -CA ca.crt -CAkey ca.key -CAcreateserial -out "$1.crt" ${4:+-extfile "$1.ext"}
}
issue version-1 prime256v1 localhost ''
issue common-name prime256v1 localhost basicConstraints=CA:FALSE
issue large-curve secp521r1 localhost subjectAltName=DNS:localhost
issue other-name prime256v1 localhost subjectAltName=DNS:elsewhere.invalid
issue revoked prime256v1 localhost subjectAltName=DNS:localhost
issue client prime256v1 carol ''
openssl pkey -in client.key -aes256 -passout pass:sesame -out locked.key

: >index
printf '[ca]\ndefault_ca = own\n[own]\ndatabase = index\ndefault_md = sha256\ndefault_crl_days = 2\n' >ca.conf
openssl ca -config ca.conf -cert ca.crt -keyfile ca.key -revoke revoked.crt
openssl ca -config ca.conf -cert ca.crt -keyfile ca.key -gencrl -out ca.crl
chown --reference=ca.key ./*.crt version-1.key common-name.key large-curve.key other-name.key revoked.key
