"""The model under training, on Megatron-Core."""
