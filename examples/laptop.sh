#!/usr/bin/env bash
# A small model on WikiText-2 or your own text, in minutes on a CPU: 1,400 updates of 2,048 tokens.
# The settings are ours, and docs/results.md has figures at this scale. In place of Muon and wsd,
# `-- --optimizer adam` trains with Adam and a cosine schedule, for 3,000 updates of 1,024 tokens.
#
#   scripts/preprocess.sh my-text data-bin/mine
#   examples/laptop.sh data-bin/mine checkpoints/mine
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/common.sh"

length=64 tokens_per_update=2048
read_arguments "$@"
schedule=(--optimizer muon --lr 0.014 --weight-decay 0.1 --lr-scheduler wsd --warmup-updates 60 --decay-share 0.8
    --max-update 1400)
if uses_adam; then
    [[ " $* " == *" --tokens-per-update "* ]] || tokens_per_update=1024
    schedule=(--optimizer adam --adam-betas '(0.9, 0.98)' --lr 3e-3 --lr-scheduler cosine --warmup-updates 300
        --max-update 3000)
fi
train --arch transformer_lm_alibi_tiny --share-decoder-input-output-embed --dropout 0 \
    --criterion fused_cross_entropy "${schedule[@]}" --clip-norm 1 --num-workers 0
