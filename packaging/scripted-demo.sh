# shellcheck shell=bash
# The demo's rows and its model's one reply, for the checks of the packages. Source it after checking.sh.

export SCRIPTED_PROVIDER_REPLY='{"kind": "question", "keyword": "parcel"}'
# shellcheck disable=SC2154 # checking.sh sets it.
printf '%s\n' 'Where is my parcel' 'Can a parcel be sent back' 'Who signs for the parcel' >"$scratch/rows.txt"

# expect_demo_results WHAT LOG
expect_demo_results() {
    expect "$1" "3 of 3 rows got a valid result." "$(grep 'rows got a valid result' "$2")"
}
