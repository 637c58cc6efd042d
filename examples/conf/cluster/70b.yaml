# @package _global_
# A 70B model on four nodes of eight 80 GB GPUs. The layout comes from the memory estimate, and has not run on a GPU.
model:
  path: meta-llama/Meta-Llama-3-70B-Instruct
  tensor_model_parallel_size: 8
  pipeline_model_parallel_size: 4
  sequence_parallel: true

generation:
  engine: trtllm
  tensor_parallel_size: 4
  kv_cache_gib: 30
  prompts_per_chunk: 256

trainer:
  precision: bf16
