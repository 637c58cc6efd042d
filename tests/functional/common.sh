# Sourced by each test: a scratch folder with a tiny model and its files, and torchrun on loopback.
# ENGINE names the rollout engine. Ranks take GPUs if they see any, up to four.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
export PYTHONPATH="$PWD/tests${PYTHONPATH:+:$PYTHONPATH}"
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT

ENGINE=${ENGINE:-native}
PRECISION=${PRECISION:-$([[ $ENGINE == trtllm ]] && echo bf16 || echo fp32)}
export TOLERANCE=$([[ $PRECISION == bf16 ]] && echo 0.1 || echo 1e-5)
ROLLOUT=(generation.engine="$ENGINE" generation.kv_cache_gib=0.25 trainer.precision="$PRECISION")
python tests/tiny.py "$WORK" 2>/dev/null

launch() {  # RANKS SCRIPT [SETTING...]
    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-conf store_type=file \
        --nproc-per-node "$1" "${@:2}"
}
