#!/usr/bin/env bash
# The paper's BookCorpus model: WikiText-103's sizes, with BERT's subwords and a tied, plain softmax.
# The paper gives no schedule, so the optimizer, dropout and 73,728 tokens an update are ours.
# Its ALiBi trained at 512 scores 13.55 at 3,072, on the withdrawn corpus. Other copies give other figures.
#
#   scripts/preprocess.sh bookcorpus data-bin/bookcorpus
#   examples/bookcorpus.sh data-bin/bookcorpus checkpoints/bookcorpus
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/common.sh"

read_arguments "$@"
expect_from_paper "the withdrawn BookCorpus, and on no other text" "" "at length 3,072" \
    512:alibi:13.55 3072:alibi:13.15 3072:sinusoidal:14.46
train --arch transformer_lm_alibi_bookcorpus --criterion fused_cross_entropy \
    --max-update 200000 --optimizer adam --adam-betas '(0.9, 0.98)' --weight-decay 0.01 --clip-norm 1 \
    --lr 5e-4 --lr-scheduler cosine --warmup-updates 4000
