#!/usr/bin/env bash
# examples/large.sh under SLURM. It requeues itself before the time limit, and resumes from its last checkpoint.
# From the checkout, with your own partition and account:
#
#   sbatch --nodes 16 examples/large.sbatch data-bin/web/shard0:data-bin/web/shard1 checkpoints/large
#
#SBATCH --job-name=alibi-1.3b
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
master="${nodes%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))"
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1

# In the background, since bash runs a trap only while it waits. SLURM_NODEID differs on each node.
# shellcheck disable=SC2016
srun --kill-on-bad-exit bash -c 'exec "$0" --node-rank "$SLURM_NODEID" "$@"' \
    "$SLURM_SUBMIT_DIR/examples/large.sh" --nodes "$SLURM_JOB_NUM_NODES" --master "$master" "$@" &
wait $!
