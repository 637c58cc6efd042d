"""TensorRT-LLM and vLLM, each in a child process for every replica."""
