PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev,cluster,onnx,s3,mlflow,wandb
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-tools test-gpu-compiler test-tf215 test-tf220 lint bench bench-finetuning docs

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]' $(PINS)
	touch $@

demo: $(VENV)/installed
	$(BIN)/run_pretraining --mesh_shape all:8 --layout num_heads:all

# SeaweedFS, a real S3 server, which the tests start on loopback. Without micromamba, those tests skip.
S3_SERVER = $(if $(shell command -v micromamba),$(VENV)/s3)
$(VENV)/s3: | $(VENV)/installed
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge 'seaweedfs>=4.18,<5'

test: $(VENV)/installed $(S3_SERVER)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

$(VENV)/peers: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[peers]'
	touch $@

test-slow: $(VENV)/peers $(S3_SERVER)
	$(BIN)/pytest -m slow

# Optimum needs an older `transformers` than the peers, so it has an environment of its own.
$(VENV)/optimum: | $(VENV)/installed
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.13.0 'optimum-onnx[onnxruntime]>=0.1,<0.2' 'sentence-transformers>=5.7,<6'

$(VENV)/javascript: | $(VENV)/installed
	npm install --prefix $@ --ignore-scripts '@huggingface/transformers@^4.3.2'

test-tools: $(VENV)/optimum $(VENV)/javascript
	$(BIN)/pytest -m "slow or not slow" -rP tests/export/test_other_tools.py

# JAX's CUDA plugin and NVIDIA's assembler compile with no GPU, and with none of CUDA's other libraries.
$(VENV)/cuda: | $(VENV)/installed
	version=$$($(BIN)/python -c 'import jax; print(jax.__version__)') && $(BIN)/pip install --quiet --no-deps --target $@ \
		jax-cuda12-pjrt==$$version jax-cuda12-plugin==$$version 'nvidia-cuda-nvcc-cu12>=12.9,<13'

test-gpu-compiler: $(VENV)/cuda
	PYTHONPATH=$(abspath $<) JAX_PLATFORMS=cpu $(BIN)/pytest -m slow --numprocesses 2 tests/planner/test_for_gpus.py

# The oldest supported versions. TensorFlow 2.15 needs PYTHON to be 3.11.
test-tf215:
	$(MAKE) test VENV=.venv-tf215 EXTRAS=dev PINS="tensorflow==2.15.1 'tokenizers==0.22.*' 'pyarrow<26'"

# The newest version with a TPU build.
test-tf220:
	$(MAKE) test VENV=.venv-tf220 EXTRAS=dev PINS="tensorflow==2.20.0"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/peers
	$(BIN)/python -m benchmarks.step ours ours,all:8 ours,bfloat16 pytorch pytorch,onednn pytorch,bfloat16 upstream --steps 9

bench-finetuning: $(VENV)/peers
	$(BIN)/python benchmarks/finetuning.py $(DATA)

docs: $(VENV)/installed
	$(BIN)/python -m tools.settings_reference > docs/settings.md
	$(BIN)/python -m tools.api_reference > docs/api.md
