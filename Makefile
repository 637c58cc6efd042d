PYTHON ?= python3
PYTHON312 ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
ENGINE ?= native
VLLM_PYTHON ?= .venv-vllm/bin/python

LOCK := requirements.lock
# What NVIDIA's TensorRT-LLM image has, and the oldest versions that pyproject.toml admits.
IMAGE_VERSIONS := 'torch==2.11.*' 'transformers==5.5.4' 'numpy<2.4'

.PHONY: setup lock demo experiment test lint unit functional test-engine test-gpu test-py312
.PHONY: bench bench-wide bench-commands bench-gpu docs

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable '.[dev]'
	@touch $@

# Resolves the latest releases. Local version labels such as +cpu are dropped, so the lock suits every build of torch.
lock:
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/python -m pip install --quiet --no-compile --editable '.[dev]'
	.venv-lock/bin/python -m pip freeze --exclude-editable > .venv-lock/frozen
	(echo '# Written by `make lock`.'; sed 's/+.*//' .venv-lock/frozen) > $(LOCK)
	rm -r .venv-lock

demo: setup
	$(BIN)/python examples/constraints/run.py demo $(ARGS)

experiment: setup
	$(BIN)/python examples/constraints/run.py experiment $(ARGS)

test: setup
	$(MAKE) --jobs 2 --output-sync unit lint
	$(MAKE) functional

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

unit: setup
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

functional: setup
	@for script in tests/functional/test_*.sh; do \
		echo "== $$script"; CUDA_VISIBLE_DEVICES= PATH="$(abspath $(BIN)):$$PATH" bash $$script || exit 1; \
	done

# These two run in the environment of PYTHON, which has the engine and its own torch, and install this package there.
test-engine:
	$(PYTHON) -m pip install --quiet --editable '.[test]'
	$(PYTHON) -m nemo_rlhf doctor 'engines=[$(ENGINE)]'
	$(PYTHON) -m pytest tests/unit/test_conformance.py -k $(ENGINE)
	ENGINE=$(ENGINE) PATH="$$(dirname "$$(command -v $(PYTHON))"):$$PATH" bash tests/functional/test_self_rewarding.sh

test-gpu:
	$(PYTHON) -m pip install --quiet --editable '.[test]'
	$(PYTHON) -m pytest tests/gpu tests/unit/test_conformance.py

# Python 3.12 with the image's versions, installed as the Dockerfile installs it.
test-py312:
	$(PYTHON312) -m venv .venv-py312
	.venv-py312/bin/python -m pip install --quiet $(IMAGE_VERSIONS)
	bash tools/install_in_image.sh $(abspath .venv-py312/bin/python)
	$(MAKE) --assume-old setup unit functional VENV=.venv-py312

# vLLM has an environment of its own: docs/user-guide/performance.md says how to make it.
bench: setup
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable '.[bench]'
	$(BIN)/python benchmarks/steps.py --vllm-python $(VLLM_PYTHON) $(ARGS)

bench-wide: setup
	$(BIN)/python benchmarks/wide.py --vllm-python $(VLLM_PYTHON) $(ARGS)

bench-commands: setup
	$(BIN)/python benchmarks/commands.py $(ARGS)

bench-gpu: setup
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable '.[bench]'
	$(BIN)/python benchmarks/gpu_limits.py
	$(BIN)/python benchmarks/gpu_step.py $(ARGS)

docs: setup
	$(BIN)/python tools/settings_page.py > docs/user-guide/settings.md
	$(BIN)/python tools/migration_page.py > docs/user-guide/migration.md
