# shellcheck shell=bash
# Sourced by the scripts and recipes: finds the commands from any folder, with or without activation.

fail() {
    echo "$(basename "$0"): error: $*" >&2
    exit 1
}

# Prints the comment at the top of the running script.
show_help() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

find_commands() {
    local checkout
    checkout=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
    command -v alibi-lm > /dev/null || PATH="$checkout/.venv/bin:$PATH"
    command -v alibi-lm > /dev/null || fail "alibi-lm is not installed; run 'make setup' in $checkout"
}
