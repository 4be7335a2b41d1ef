#!/usr/bin/env bash
# Usage: eval_extrapolate.sh DATA CHECKPOINT... [OPTIONS]
#
# Scores each checkpoint on DATA's valid split, at 1 to 16 times its training length.
# OPTIONS are those of `alibi-lm eval --help`.
#
#   eval_extrapolate.sh demo/data demo/alibi/checkpoint_last.pt --lengths 64,4096 --plot long.png
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/environment.sh"

case "${1:-}" in -h | --help) show_help && exit ;; esac
find_commands
if [[ $# -ge 2 && $1 != -* && $2 != -* ]]; then
    set -- "$1" --path "${@:2}"
fi
exec alibi-lm eval "$@"
