# Every target sets up what it needs in VENV. The variables are described in docs/building.md.
VENV ?= .venv
PYTHON ?= python3
TORCH_VERSION ?= 2.11.0
PYTEST_ARGS ?=

BIN := $(VENV)/bin
CXX_FILES = $(shell find csrc -name '*.h' -o -name '*.hpp' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.cu')
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')

.PHONY: demo test build check-spills lint format clean kernels-if-wanted
.NOTPARALLEL:

demo: needs-runtime kernels-if-wanted
	$(BIN)/python -m hpc_ops demo

# Each worker holds torch and a CUDA context, so more than eight cost more than they gain.
test: needs-test kernels-if-wanted
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

build: needs-runtime needs-kernels
	@$(BIN)/python -m build_support

check-spills:
	@$(BIN)/python -m build_support.spills

lint: needs-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: needs-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist hpc_ops.egg-info hpc_ops/_C.abi3.so

kernels-if-wanted:
	@$(if $(HAS_GPU)$(TORCH_CUDA_ARCH_LIST),$(MAKE) --no-print-directory build,\
	  echo "hpc_ops: no GPU found and TORCH_CUDA_ARCH_LIST is unset: running on the reference path")

# Only CUTLASS's headers are used, and its dependencies could replace torch's cuda-bindings.
needs-kernels: PIP_ARGS = --no-deps

# The venv remembers each list it has installed, so pip runs only when a list changes.
needs-%: $(VENV)/.has-torch
	@wanted=$$($(BIN)/python -m build_support.requirements $*) || exit; \
	if [ "$$wanted" != "$$(cat $(VENV)/.has-$* 2>/dev/null)" ]; then \
	  echo "$$wanted" | $(BIN)/python -m pip install $(PIP_ARGS) -r /dev/stdin && \
	  echo "$$wanted" > $(VENV)/.has-$*; \
	fi

# A venv that already has a torch keeps it.
$(VENV)/.has-torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit(\
	  f"hpc_ops: error: PYTHON: expected Python 3.11 or later, got {sys.version}")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip show -qq torch || $(BIN)/python -m pip install 'torch==$(TORCH_VERSION)'
	@touch $@
