#!/usr/bin/env bash
# A model of today's kind: 12 layers × 768 with RMS norm, SwiGLU and QK-norm, in bf16, with any --position.
# With 50,000 subwords it has 123M parameters. It sees 2.6 billion tokens, in 5,000 updates of 524,288.
# The settings are ours, and have not been tuned. Add `-- --pointer` for a model that gains from long context.
# `-- --optimizer adam` trains with Adam and a cosine schedule in place of Muon and wsd, and can be sharded.
#
#   alibi-lm prepare my-text --vocab-size 50000 --mark-documents --destdir data-bin/subwords
#   examples/current.sh data-bin/subwords checkpoints/current --check
#   examples/current.sh data-bin/subwords checkpoints/current
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/common.sh"

length=1024 tokens_per_update=524288 max_tokens=16384 usual_precision=bf16
read_arguments "$@"
optimizer=(--optimizer muon --lr-scheduler wsd)
if uses_adam; then optimizer=(--optimizer adam --adam-betas '(0.9, 0.95)' --lr-scheduler cosine --min-lr 6e-5); fi
train --arch transformer_lm_alibi_125m --norm rms --gated-ffn --activation-fn silu --qk-norm --dropout 0 \
    --criterion fused_cross_entropy --max-update 5000 "${optimizer[@]}" --lr 6e-4 --warmup-updates 250 \
    --weight-decay 0.1 --clip-norm 1 --save-interval-updates 250
