# @package _global_
# An 8B model on one node of eight 80 GB GPUs. The layout comes from the memory estimate, and has not run on a GPU.
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct
  tensor_model_parallel_size: 2
  sequence_parallel: true

generation:
  engine: trtllm
  tensor_parallel_size: 1
  kv_cache_gib: 44
  prompts_per_chunk: 512

trainer:
  precision: bf16
