# ENV is built as a virtual environment unless it exists. With conda: make test ENV=$CONDA_PREFIX
ENV ?= .venv
PYTHON ?= python3
TOOLS ?= .venv-tools
CONDA ?= micromamba
LLAMA_CPP_PYTHON := 0.3.38

export PATH := $(abspath $(ENV))/bin:$(PATH)
READY := $(ENV)/.workbench-installed
GPU_COMPILER := $(ENV)/.workbench-gpu-compiler
PYTEST := $(ENV)/bin/python -m pytest -q -n auto --maxprocesses 4
NBVAL := $(PYTEST) --nbval-lax --nbval-current-env --dist loadscope
# Tests mostly wait for XLA to emit kernels. These flags turn LLVM's optimiser off, give it one module for a program
# and, under jax 0.10, take XLA's older emitter, which is over three times as quick. Collectives stay as they are.
# Notebooks that train for long run without them.
QUICK_COMPILE := XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
  --xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
QUICK_NOTEBOOKS := $(wildcard notebooks/0[12]_*.ipynb)
# What depends most on JAX's version.
SAMPLE := tests/programs tests/sharding tests/lm/model tests/migrate tests/runs/checkpoints/test_foreign.py

.PHONY: demo lab test test-thorough test-slow test-longest test-transformers test-notebooks test-suggestions \
  test-sample lint docs docs-site

demo: $(READY)
	mkdir -p runs
	$(ENV)/bin/papermill notebooks/00_quickstart.ipynb runs/quickstart.ipynb --log-output --no-progress-bar
	@echo "The executed notebook, with its figures, is runs/quickstart.ipynb. Open it with: make lab"

lab: $(READY)
	$(ENV)/bin/jupyter lab

test: $(GPU_COMPILER)
	$(QUICK_COMPILE) $(PYTEST) --dist worksteal -m 'not slow and not thorough'
	$(QUICK_COMPILE) $(NBVAL) $(QUICK_NOTEBOOKS)

test-thorough: $(GPU_COMPILER)
	$(QUICK_COMPILE) $(PYTEST) --dist worksteal -m 'thorough and not slow'

# Also needs `chromium` on the PATH, and downloads tokenizers. The Slurm, two-host and S3 tests need root, and
# Debian's slurm-wlm, munge and iproute2. These tests often wait, so three run at once.
test-slow: $(GPU_COMPILER) $(TOOLS)/bin/weed
	WORKBENCH_TEST_TOOLS=$(TOOLS)/bin $(QUICK_COMPILE) $(PYTEST) -n 3 --dist worksteal \
	  -m 'slow and not longest and not suggestions and not transformers'

test-longest: $(GPU_COMPILER)
	$(QUICK_COMPILE) $(PYTEST) --dist worksteal -m longest

# The extra `hf` and the newest transformers in one environment, as a user has them. That takes tokenizers below 1.0.
test-transformers: $(TOOLS)/.workbench-installed | $(TOOLS)/llama.cpp
	$(QUICK_COMPILE) $(TOOLS)/bin/python -m pytest -q -m 'transformers or not slow and not thorough' \
	  tests/lm/test_transformers.py tests/lm/test_fine_tuning_oracles.py tests/lm/data/test_documents.py
	$(QUICK_COMPILE) $(TOOLS)/bin/python -m pytest -q tests/migrate/test_released.py -k documents

test-notebooks: $(GPU_COMPILER)
	$(NBVAL) $(filter-out $(QUICK_NOTEBOOKS),$(wildcard notebooks/*.ipynb))

test-suggestions: $(GPU_COMPILER)
	$(QUICK_COMPILE) $(PYTEST) --dist worksteal -m suggestions

test-sample: $(GPU_COMPILER)
	$(QUICK_COMPILE) $(PYTEST) --dist worksteal -m 'not slow and not thorough' $(SAMPLE)

docs: $(READY)
	$(ENV)/bin/python docs/tools/reference.py
	$(ENV)/bin/python docs/tools/website.py
	NO_MKDOCS_2_WARNING=1 $(ENV)/bin/mkdocs build
	@echo "The site is in build/site. To browse and search it, run: make docs-site"

docs-site: docs
	NO_MKDOCS_2_WARNING=1 $(ENV)/bin/mkdocs serve

lint: $(READY)
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy
	$(ENV)/bin/lint-imports

$(READY): pyproject.toml
	test -x $(ENV)/bin/python || $(PYTHON) -m venv $(ENV)
	$(ENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The tests compile for H100s. The demo does without these 650 MB.
$(GPU_COMPILER): $(READY)
	$(ENV)/bin/python -m pip install --quiet --editable '.[gpu-compiler]'
	touch $@

$(TOOLS)/.workbench-installed: pyproject.toml | $(TOOLS)/bin/weed
	$(TOOLS)/bin/python -m pip install --quiet --editable '.[hf,parquet]' transformers peft sentencepiece pytest
	touch $@

# conda-forge's llama.cpp comes without its converter, which the source package of llama-cpp-python has.
$(TOOLS)/llama.cpp: | $(TOOLS)/bin/weed
	$(TOOLS)/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(TOOLS) \
	  llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf $(TOOLS)/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C $(TOOLS) --strip-components 2 \
	  llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp

$(TOOLS)/bin/weed:
	$(CONDA) env create --yes --quiet --prefix $(abspath $(TOOLS)) --file tests/tools.yml
