#!/usr/bin/env bash
# The paper's 1.3B model, on one node or many through torchrun: 50,000 updates.
# The paper gives no schedule, so the optimizer and the 2,097,152 tokens an update are ours.
# Its ALiBi trained at 1,024 scores 8.92 at 2,048, on 461 GB of CC100 and RoBERTa text.
# Needs `pip install fairscale`. On each of 4 nodes, with its own --node-rank from 0 to 3:
#
#   examples/large.sh data-bin/web/shard0:data-bin/web/shard1 checkpoints/large \
#       --nodes 4 --node-rank 0 --master FIRST_NODE:29500
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/common.sh"

length=1024 tokens_per_update=2097152 max_tokens=8192
read_arguments "$@"
expect_from_paper "its own 461 GB corpus, and on no other text" "" "at length 2,048" \
    1024:alibi:8.92 2048:sinusoidal:8.83
sharding=(--ddp-backend legacy_ddp --fp16-no-flatten-grads)
((gpus * nodes == 1)) || sharding+=(--zero-sharding os)
train --arch transformer_lm_alibi_1_3b --criterion fused_cross_entropy --checkpoint-activations "${sharding[@]}" \
    --max-update 50000 --optimizer adam --adam-betas '(0.9, 0.98)' --weight-decay 0.01 --clip-norm 1 \
    --lr 2e-4 --lr-scheduler cosine --warmup-updates 2000 --save-interval-updates 250
