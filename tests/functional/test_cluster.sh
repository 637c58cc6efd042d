#!/usr/bin/env bash
# One node, two torchrun nodes on loopback, and the Slurm script with a pause and a requeue, all end with one model.
# The model is named by a Hub id and comes from the Hub's cache, offline.
source "$(dirname "$0")/common.sh"
export GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 HF_HUB_CACHE="$WORK/hub" WORK
commit=$(printf '%040d' 1)
mkdir -p "$WORK"/hub/models--tests--tiny/{refs,snapshots} "$WORK/bin"
printf "$commit" >"$WORK/hub/models--tests--tiny/refs/main"
mv "$WORK/model" "$WORK/hub/models--tests--tiny/snapshots/$commit"

JOB=(self_rewarding model.path=tests/tiny model.pipeline_model_parallel_size=2 data.train="$WORK/prompts.jsonl"
    generation.engine=native generation.max_new_tokens=6 judge.template="$WORK/judge.jinja" judge.max_new_tokens=4
    judge.min_accuracy=0
    algorithm.drop_cut_off=false algorithm.min_margin=0 optim.lr=1e-3 trainer.max_iterations=1 trainer.precision=fp32
    trainer.global_batch_size=3 exp_manager.create_tensorboard_logger=false)
free_port() { python -c "import socket; s = socket.socket(); s.bind(('127.0.0.1', 0)); print(s.getsockname()[1])"; }

launch 2 -m nemo_rlhf train "${JOB[@]}" exp_manager.explicit_log_dir="$WORK/one"

port=$(free_port) nodes=()
for node in 0 1; do  # each takes a GPU of its own, if there are any
    CUDA_VISIBLE_DEVICES=$(cut -d, -f$((node + 1)) <<<"${CUDA_VISIBLE_DEVICES-0,1}") OMP_NUM_THREADS=1 \
        torchrun --nnodes 2 --node-rank $node --master-addr 127.0.0.1 --master-port "$port" \
        -m nemo_rlhf train "${JOB[@]}" exp_manager.explicit_log_dir="$WORK/two" &
    nodes+=($!)
done
for pid in "${nodes[@]}"; do wait "$pid"; done

cat >"$WORK/bin/srun" <<'SRUN'
#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_STEP_NODELIST=localhost SLURM_NODEID=0
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@"
first=$?
wait $!
second=$?
exit $((second > first ? second : first))
SRUN
printf '#!/bin/sh\necho "$@" >>"$WORK/scontrol.log"\n' >"$WORK/bin/scontrol"
chmod +x "$WORK"/bin/*
sbatch() {  # SECONDS
    PATH="$WORK/bin:$PATH" SLURM_JOB_ID=$$ SLURM_JOB_END_TIME=$(($(date +%s) + $1)) MARGIN_MINUTES=1 \
        bash examples/slurm/train.sbatch "${JOB[@]}" exp_manager.explicit_log_dir="$WORK/slurm"
}
status=0 && sbatch 62 || status=$?
[[ $status == 75 ]]
[[ ! -e $WORK/slurm/model ]]
sbatch 90000
# A job that was cancelled waits for its run to pause, and is not requeued.
printf '#!/bin/sh\nkill -TERM $PPID\nexit 75\n' >"$WORK/bin/srun"
status=0 && sbatch 90000 || status=$?
[[ $status == 75 ]]
[[ $(cat "$WORK/scontrol.log") == "requeue $$" ]]
grep -q "max_time: '\?1:00:5" "$WORK/slurm/config.yaml"

python - "$WORK" <<'PYTHON'
import sys
from pathlib import Path

from safetensors.numpy import load_file

work = Path(sys.argv[1])
initial = load_file(next(work.glob("hub/*/snapshots/*/model.safetensors")))
one = load_file(work / "one/model/model.safetensors")
assert all(abs(one[name] - initial[name]).max() > 1e-4 for name in initial)
for run in ("two", "slurm"):
    other = load_file(work / run / "model/model.safetensors")
    assert all(abs(one[name] - other[name]).max() < 1e-5 for name in initial), run
PYTHON
