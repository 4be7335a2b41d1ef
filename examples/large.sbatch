#!/usr/bin/env bash
# examples/large.sh under SLURM. Ten minutes before the time limit, or when preempted, it saves and requeues itself.
# From the checkout, with your own partition and account:
#
#   sbatch --nodes 16 examples/large.sbatch data-bin/web/shard0:data-bin/web/shard1 checkpoints/large
#
#SBATCH --job-name=alibi-1.3b
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
master="${nodes%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))"

# Gives the trainers up to 9 minutes to save. srun passes SIGUSR1 on to them, where SIGTERM would make it kill them.
save() {
    kill -USR1 "$step"
    for _ in {1..540}; do
        kill -0 "$step" 2> /dev/null || break
        sleep 1
    done
}

# Preemption's SIGTERM ends the job before its grace time does, and SLURM may then count it as failed.
requeue_if_preempted() {
    if [[ $(scontrol show job "$SLURM_JOB_ID") == *PreemptTime=[0-9]* ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
}

# In the background, since bash runs a trap only while it waits. SLURM_NODEID differs on each node.
# shellcheck disable=SC2016
srun --kill-on-bad-exit --cpu-bind=none bash -c 'exec "$0" --node-rank "$SLURM_NODEID" "$@"' \
    "$SLURM_SUBMIT_DIR/examples/large.sh" --nodes "$SLURM_JOB_NUM_NODES" --master "$master" "$@" &
step=$!
trap 'save || true; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'save || true; requeue_if_preempted; exit 143' TERM
wait "$step" || {
    status=$?
    requeue_if_preempted
    exit "$status"
}
