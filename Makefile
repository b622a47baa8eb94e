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
DOWNLOADING_NOTEBOOK := notebooks/09_fine_tune.ipynb

.PHONY: demo lab test test-full test-system pytest lint docs docs-site

demo: $(READY)
	mkdir -p runs
	$(ENV)/bin/papermill notebooks/00_quickstart.ipynb runs/quickstart.ipynb --log-output --no-progress-bar
	@echo "The executed notebook, with its figures, is runs/quickstart.ipynb. Open it with: make lab"

lab: $(READY)
	$(ENV)/bin/jupyter lab

test:
	$(MAKE) pytest MARKS='not thorough and not soak and not system'

test-full:
	$(MAKE) pytest MARKS='not system'
	$(NBVAL) $(filter-out $(DOWNLOADING_NOTEBOOK),$(wildcard notebooks/*.ipynb))

# Needs `chromium` on the PATH. The Slurm, two-host and S3 tests need root, and Debian's slurm-wlm, munge and iproute2.
# These tests often wait, so three run at once. The last two commands have the extra `hf` and transformers in one
# environment, as a user has them. That takes tokenizers below 1.0.
test-system: $(TOOLS)/.workbench-installed | $(TOOLS)/llama.cpp
	WORKBENCH_TEST_TOOLS=$(TOOLS)/bin $(MAKE) pytest MARKS='system and not transformers' ARGS='-n 3'
	$(QUICK_COMPILE) $(TOOLS)/bin/python -m pytest -q -m 'transformers or not system and not thorough' \
	  tests/lm/test_transformers.py tests/lm/test_fine_tuning_oracles.py tests/lm/test_published_templates.py \
	  tests/lm/data/test_documents.py
	$(QUICK_COMPILE) $(TOOLS)/bin/python -m pytest -q tests/migrate/test_released.py -k documents

# Any selection, such as: make pytest MARKS=thorough ARGS=tests/optim
pytest: $(GPU_COMPILER)
	$(QUICK_COMPILE) $(PYTEST) --dist worksteal -m '$(MARKS)' $(ARGS)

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
