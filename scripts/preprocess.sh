#!/usr/bin/env bash
# Usage: preprocess.sh SOURCE DESTDIR [OPTIONS]
#
# Turns SOURCE into a corpus for fairseq-train. SOURCE is wikitext-103, wikitext-2, their -raw forms,
# bookcorpus, or your own file, folder or zip. OPTIONS are those of `alibi-lm prepare --help`.
#
#   preprocess.sh wikitext-103 data-bin/wikitext-103
#   preprocess.sh my-books data-bin/books --tokenizer sentencepiece --vocab-size 16000
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/environment.sh"

case "${1:-}" in -h | --help) show_help && exit ;; esac
find_commands
if [[ $# -ge 2 && $1 != -* && $2 != -* ]]; then
    set -- "$1" --destdir "${@:2}"
fi
exec alibi-lm prepare "$@"
