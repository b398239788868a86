# TORCH picks the build, for example: make test TORCH="torch --index-url <the CPU wheels' index>"
TORCH ?= torch
# The tests run on .python-version's Python. For another: make test PYTHON_VERSION=3.15
DEFAULT_VERSION := $(shell cat .python-version)
PYTHON_VERSION ?= $(DEFAULT_VERSION)
VENV = $(if $(filter $(DEFAULT_VERSION),$(PYTHON_VERSION)),.venv,.venv/python-$(PYTHON_VERSION))
BIN = $(VENV)/bin
# uv installs each package once for all environments, and finds or downloads each Python.
UV = .venv/uv/bin/uv
create_environment = PYENV_VERSION=$(2) $(UV) venv -q --seed --allow-existing --no-project --python $(2) $(1)
INSTALL = $(UV) pip install -q --python
# uv compiles no bytecode. Without a cache, each process of the tests would compile PyTorch and Transformers again.
unexport PYTHONDONTWRITEBYTECODE
# TESTS narrows a test target, for example: make test TESTS=tests/data
PYTEST = -m pytest -q -n 2 --dist worksteal
# The GPU targets use the environment that is there. They need torch, transformers, accelerate, peft and pytest-xdist.
READY = $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
GPU_STAGES = tests connection gated kinds step decoding pretraining models smollm2 sanitizer ragged
TRITONS = 3.6 3.8 3.9
VARIANTS = paper single-pass deepseek-v4 gated
PTX_TARGETS ?= sm_80 sm_90
PTX_TESTS ?= tests/kernels/test_values.py tests/kernels/test_self_check.py tests/kernels/test_decoding.py tests/kernels/test_invariance.py tests/kernels/test_gated.py tests/models/test_native.py \
	-k "(not torch and not test_native) or takes_over or (triton and every_gradient)"
OLDEST_TESTS ?= tests/kernels tests/models -m "not slow"

.PHONY: test test-slow test-families test-oldest test-vllm test-deepspeed test-llama-cpp lint docs demo study-gpu matrix ptx peers gpu gpu-toy $(GPU_STAGES:%=gpu-%)

test: $(VENV)/dev
	$(BIN)/python $(PYTEST) -m "not slow" $(TESTS)

test-slow: $(VENV)/dev
	$(BIN)/python $(PYTEST) -m slow $(TESTS)

test-families: $(VENV)/dev
	$(BIN)/python $(PYTEST) --all-families -m families tests/training $(TESTS)
	PYTHONPATH=$(CURDIR):tests $(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 tests/training/sequence_parallel_job.py families

# The source on PYTHONPATH, with the versions of a GPU image: Python 3.12, torch 2.11, Triton 3.6 and transformers 5.17.
test-oldest: .venv/torch-2.11/ready
	PYTHONPATH=$(CURDIR) .venv/torch-2.11/bin/python $(PYTEST) $(OLDEST_TESTS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev
	rm -rf build/pages && mkdir -p build/pages/tools/ptxrun
	cp -r *.md LICENSE docs examples build/pages && cp tools/ptxrun/README.md build/pages/tools/ptxrun
	$(BIN)/mkdocs build --strict

# A real vLLM server on loopback. Without a GPU, vLLM's CUDA wheel runs on the CPU, with tools/vllm_on_cpu.py.
test-vllm: .venv/vllm/ready
	.venv/vllm/bin/python -m pytest -q -m vllm tests/serving

# DeepSpeed stays out of the environment, where Accelerate would import it in every test.
test-deepspeed: .venv/deepspeed
	PYTHONPATH=$(CURDIR)/$< $(BIN)/python -m pytest -q -m deepspeed tests/training

# Needs llama.cpp's programs on the path, for example from conda-forge, and LLAMA_CPP=<its source tree>, for the converter.
test-llama-cpp: $(VENV)/dev
	$(BIN)/python -m pytest -q --no-skips -m llama_cpp tests/serving

demo: $(VENV)/base
	$(BIN)/python examples/demo.py

matrix: $(TRITONS:%=.venv/triton-%)
	failed=0; for triton in $^; do for variant in $(VARIANTS); do \
		PYTHONPATH=$$triton $(BIN)/python -m benchmarks.compiled --variant $$variant $(MATRIX) || failed=1; \
	done; done; exit $$failed

ptx: $(VENV)/dev
	TRITON_INTERPRET=0 $(BIN)/python $(PYTEST) tools/ptxrun
	for target in $(PTX_TARGETS); do $(BIN)/python $(PYTEST) -p tools.ptxrun.plugin --ptx $$target $(PTX_TESTS) || exit; done

# Apart from the environment, and without the PyTorch that they would bring. On the path, Transformer Engine breaks PEFT.
peers:
	$(READY) -m pip install -q --no-deps --upgrade --target .peers/site -r benchmarks/peers.txt
	$(READY) -m pip install -q --no-deps --upgrade --target .peers/engines -r benchmarks/peer_engines.txt

gpu:
	$(READY) -m benchmarks.gpu

$(GPU_STAGES:%=gpu-%): gpu-%:
	$(READY) -m benchmarks.gpu $*

# STUDY passes options, for example: make study-gpu STUDY="--data corpus --dry-run"
study-gpu:
	$(READY) -m benchmarks.studies gpu $(STUDY)

gpu-toy:
	$(READY) -m benchmarks.gpu --toy

$(UV):
	python3 -m pip install -q --no-warn-script-location --target .venv/uv uv

$(VENV)/base: pyproject.toml | $(UV)
	$(call create_environment,$(VENV),$(PYTHON_VERSION))
	$(INSTALL) $(VENV) $(TORCH)
	$(INSTALL) $(VENV) -e .
	touch $@

# PyTorch's GPU builds bring their own Triton, which must not be replaced. Its CPU builds bring none.
$(VENV)/dev: $(VENV)/base
	$(INSTALL) $(VENV) -e ".[dev]"
	$(BIN)/python -c "import triton" 2>/dev/null || $(INSTALL) $(VENV) "triton; sys_platform == 'linux'"
	$(INSTALL) $(VENV) --no-deps "liger-kernel; sys_platform == 'linux'"
	touch $@

.venv/triton-%: | $(VENV)/dev
	$(INSTALL) $(VENV) --no-deps --target $@ "triton==$*.*"

.venv/deepspeed: | $(VENV)/dev
	$(INSTALL) $(VENV) --no-deps --target $@ deepspeed einops hjson msgpack ninja py-cpuinfo

# On a CPU, vLLM needs only the requirements that it lists before PyTorch.
.venv/vllm/ready: pyproject.toml | $(UV)
	$(call create_environment,$(@D),$(DEFAULT_VERSION))
ifeq ($(shell command -v nvidia-smi),)
	$(INSTALL) $(@D) --no-deps "vllm==0.36.*"
	sed -n '/^Requires-Dist: torch==/q;s/^Requires-Dist: //p' $(@D)/lib/*/site-packages/vllm-*/METADATA > $(@D)/needs.txt
	$(INSTALL) $(@D) $(TORCH)
	$(INSTALL) $(@D) -r $(@D)/needs.txt pytest trl -e .
	$(@D)/bin/python -c "import triton" 2>/dev/null || $(INSTALL) $(@D) triton
else
	$(INSTALL) $(@D) pytest trl -e ".[vllm]"
endif
	touch $@

# The package itself needs a later Python to install. Triton 3.6's interpreter needs NumPy below 2.4.
.venv/torch-2.11/ready: pyproject.toml | $(UV)
	$(call create_environment,$(@D),3.12)
	$(INSTALL) $(@D) "torch==2.11.*" transformers==5.17.0 "numpy<2.4" liger-kernel pytest pytest-xdist \
		accelerate datasets evaluate matplotlib peft xxhash
	touch $@
