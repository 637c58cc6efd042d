#!/usr/bin/env bash
# Runs `nemo-rlhf train` with one rank a GPU. It saves before the time limit, and requeues itself until the run is over.
#
#   sbatch --nodes 4 examples/slurm/train.sbatch meta_rewarding \
#       --config-path examples/conf --config-name meta_rewarding_70b data.train=prompts.jsonl data.seed=judging.jsonl
#
# IMAGE names a container for Pyxis, and MOUNTS its folders (default: this one). MARGIN_MINUTES must cover a chunk of
# prompts, or the end of an iteration, and a save. --mem=0 requests all of a node's memory, which --exclusive does not.
#
#SBATCH --job-name nemo-rlhf
#SBATCH --ntasks-per-node 8
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time 04:00:00
#SBATCH --requeue
#SBATCH --open-mode append
set -euo pipefail
PAUSED=75

end=${SLURM_JOB_END_TIME:-$(date +%s --date "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %e)")}
seconds=$((end - $(date +%s) - 60 * ${MARGIN_MINUTES:-30}))
if ((seconds <= 0)); then
    echo "error: the time limit leaves nothing beyond MARGIN_MINUTES=${MARGIN_MINUTES:-30}." >&2
    exit 1
fi
max_time=$((seconds / 86400)):$(date --utc --date "@$seconds" +%T)

container=()
if [[ -n ${IMAGE:-} ]]; then
    container=(--container-image "$IMAGE" --container-mounts "${MOUNTS:-$PWD:$PWD}" --container-workdir "$PWD")
fi

# At SIGTERM the run saves and pauses. Wait for that, and leave it to Slurm whether the job comes back.
terminated=
trap 'terminated=yes' TERM
status=0
srun --kill-on-bad-exit=1 "${container[@]}" nemo-rlhf train "$@" trainer.max_time="$max_time" || status=$?
if [[ $status == "$PAUSED" && -z $terminated ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
