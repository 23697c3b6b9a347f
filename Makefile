# Every target sets up what it needs, in .venv and build/. Only Python 3.11 or later and make are assumed,
# and for the tests g++ 12 or later.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
WORK := build/work
PACKAGES := cli codegen engine families formats integrations planner runtime templates

# Without bytecode, every process that a test starts compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-real test-exhaustive test-cu12 test-install test-browser bench clean

demo: .venv/installed
	$(BIN)/strata-compile demo

test: .venv/installed
	$(BIN)/pytest -q -n auto --dist worksteal -m "not real_model and not exhaustive and not install and not torch and not browser"

lint: .venv/installed .venv/torch-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# The tests on a real model, which download 2.6 GB, and those that need torch.
test-real: granite
	STRATA_GRANITE=$(WORK)/granite $(BIN)/pytest -q -n 2 --dist loadfile -m "real_model or torch"

# The wheel and a git URL in fresh environments, and every example of the README and the manual.
test-install: granite
	STRATA_GRANITE=$(WORK)/granite $(BIN)/pytest -q -m install tests/install

# The page at /, in the system's Chromium. Where that is missing it is installed, which takes root and apt.
test-browser: .venv/installed
	command -v chromium >/dev/null || { apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium; }
	$(BIN)/pip install --quiet playwright
	$(BIN)/pytest -q -m browser tests/page

test-exhaustive: .venv/installed
	$(BIN)/pytest -q -n auto --dist worksteal -m exhaustive

# The package as a user installs it for older cards, with CUDA 12's compiler.
test-cu12:
	rm -rf $(WORK)/cu12 build/lib
	$(PYTHON) -m venv $(WORK)/cu12
	$(WORK)/cu12/bin/pip install --quiet '.[cu12]' pytest
	$(WORK)/cu12/bin/strata-compile build qwen3.8-flash-next-q2_0 --gpu P40 --gpu V100 -o $(WORK)/cu12/artifact
	$(WORK)/cu12/bin/pytest -q -m exhaustive -k 'sm_61 or sm_70' tests/codegen/test_compile.py tests/codegen/test_dense_compile.py

bench: granite $(WORK)/peer/lib/libdriver.so
	PATH="$(BIN):$$PATH" LD_LIBRARY_PATH="$$($(BIN)/python -c 'import nvidia; print(*nvidia.__path__)')/cu13/lib:$$LD_LIBRARY_PATH" \
		python -m benchmarks $(if $(TRACES),--traces $(TRACES)) --peer $(WORK)/peer --activations $(WORK)/granite/activations.npz \
		--granite $(WORK)/granite/granite-Q4_K_M.gguf --granite hf:ibm-granite/granite-3.1-1b-a400m-instruct

clean:
	rm -rf .venv build *.egg-info

# A strict editable install is a tree of links, which mypy can follow. A folder's date shows a new file in it.
.venv/installed: pyproject.toml $(shell find $(PACKAGES) -type d -not -name __pycache__)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]' --config-settings editable_mode=strict
	touch $@

.venv/torch-installed: pyproject.toml | .venv/installed
	$(BIN)/pip install --quiet -c .ci/constraints.txt torch 'transformers>=5.17' sentencepiece
	touch $@

.PHONY: granite
granite: .venv/installed .venv/torch-installed
	PATH="$(BIN):$$PATH" benchmarks/granite/prepare.sh $(WORK)/granite

$(WORK)/peer/lib/libdriver.so: | .venv/installed
	PATH="$(BIN):$$PATH" benchmarks/peer/build.sh $(WORK)/peer $(ARCH)
