# shellcheck shell=bash
# What the check-* scripts share. They run from the checkout's root, with a scratch folder and no provider.

unset OPENAI_API_KEY OPENAI_BASE_URL ANTHROPIC_API_KEY ANTHROPIC_BASE_URL FILE ROWS
scratch=$(mktemp --directory)
# Root runs Postgres as another user.
chmod 711 "$scratch"
trap 'tidy_up; rm -rf "$scratch"' EXIT

tidy_up() {
    :
}

fail() {
    tail -n 40 "$scratch"/*.log >&2 || true
    echo "FAILED: $1" >&2
    exit 1
}

# expect WHAT WANTED GOT
expect() {
    [[ $3 == "$2" ]] || fail "$1: wanted \"$2\", got \"$3\""
    echo "ok: $1"
}

# refuses WORDS COMMAND...: the command fails, and says those words.
refuses() {
    if "${@:2}" >"$scratch/refusal.log" 2>&1 || ! grep --quiet --fixed-strings -- "$1" "$scratch/refusal.log"; then
        fail "no refusal with \"$1\" from: ${*:2}"
    fi
    echo "ok: refused with \"$1\""
}

# eventually WHAT COMMAND...
eventually() {
    local deadline=$((SECONDS + 120))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "gave up waiting until $1"
        sleep 0.1
    done
}
