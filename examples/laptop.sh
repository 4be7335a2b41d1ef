#!/usr/bin/env bash
# A small model on WikiText-2 or your own text, in minutes on a CPU: 3,000 updates of 1,024 tokens.
# The settings are ours; docs/replication.md has figures at this scale.
#
#   scripts/preprocess.sh my-text data-bin/mine
#   examples/laptop.sh data-bin/mine checkpoints/mine
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/common.sh"

length=64 tokens_per_update=1024
read_arguments "$@"
train --arch transformer_lm_alibi_tiny --share-decoder-input-output-embed --dropout 0 \
    --criterion fused_cross_entropy --max-update 3000 --optimizer adam --adam-betas '(0.9, 0.98)' --clip-norm 1 \
    --lr 3e-3 --lr-scheduler cosine --warmup-updates 300 --num-workers 0
