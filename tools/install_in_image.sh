#!/usr/bin/env bash
# Installs this package and its extras with the Python that is named, keeping that Python's own torch.
# vLLM is left out: it needs another torch than TensorRT-LLM does.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1

# pip must work around what NVIDIA has built together, and fail rather than replace it.
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
"$python" -m pip list --format freeze |
    grep -iE '^(torch|torchvision|(pytorch[-_])?triton|transformers|numpy|tensorrt[-_]llm|transformer[-_]engine)==' >"$pins"
"$python" -m pip install --quiet --constraint "$pins" --editable '.[trtllm,wandb,mlflow,test]'

for module in ray wandb mlflow pytorch_lightning megatron.core nemo_rlhf.cli.train; do
    "$python" -c "import $module"
    echo "$module imports"
done
