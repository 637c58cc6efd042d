ARG TAG=1.3.0rc29
FROM nvcr.io/nvidia/tensorrt-llm/release:${TAG}

# NVIDIA's PyTorch images bring apex. It is built only where the base has dropped it; PyPI's "apex" is something else.
ARG APEX_REF=25.09
ARG APEX_ARCHITECTURES="8.0 9.0 10.0+PTX"
RUN python3 -c "import apex.optimizers, amp_C" || \
    APEX_CPP_EXT=1 APEX_CUDA_EXT=1 TORCH_CUDA_ARCH_LIST="${APEX_ARCHITECTURES}" \
    python3 -m pip install --no-cache-dir --no-build-isolation "git+https://github.com/NVIDIA/apex.git@${APEX_REF}"

WORKDIR /opt/nemo_rlhf
COPY . .
RUN PIP_NO_CACHE_DIR=1 bash tools/install_in_image.sh python3

# TensorRT-LLM cannot be imported without a GPU's driver, which a build lacks. `nemo-rlhf doctor` imports it.
RUN python3 -c "import apex.optimizers, amp_C, importlib.util; assert importlib.util.find_spec('tensorrt_llm')"

# Kernels that are compiled at run time are then compiled for the GPU that is there.
ENV TORCH_CUDA_ARCH_LIST=""
CMD ["nemo-rlhf", "doctor"]
