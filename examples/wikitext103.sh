#!/usr/bin/env bash
# The paper's WikiText-103 model and schedule: 247M parameters, 286,000 updates of 73,728 tokens.
# ALiBi trained at 512 should score 19.73 at 512 and 18.40 at 3,512.
#
#   scripts/preprocess.sh wikitext-103 data-bin/wikitext-103
#   examples/wikitext103.sh data-bin/wikitext-103 checkpoints/wikitext-103
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/common.sh"

read_arguments "$@"
expect_from_paper WikiText-103 267740 "in non-overlapping windows of the training length" \
    64:sinusoidal:28.03 64:alibi:28.46 \
    512:sinusoidal:20.05 512:rotary:20.07 512:t5:19.65 512:alibi:19.73 \
    1024:sinusoidal:19.34 1024:rotary:19.33 1024:t5:18.80 1024:alibi:18.66 \
    3072:sinusoidal:18.67 3072:rotary:18.57 3072:t5:18.01 3072:alibi:17.60
train --arch transformer_lm_alibi_wiki103 --criterion fused_cross_entropy --ddp-backend legacy_ddp \
    --max-update 286000 --optimizer nag --clip-norm 0.1 \
    --lr 1.0 --warmup-init-lr 1e-7 --warmup-updates 16000 --min-lr 1e-4 --stop-min-lr 1e-9 \
    --lr-scheduler cosine --lr-period-updates 270000 --t-mult 2 --lr-shrink 0.75
