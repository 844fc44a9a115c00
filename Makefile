# `make serve` and `make test` set up everything that they need in .venv.
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
ARGS ?=

BIN := .venv/bin
# Most of torch and transformers is never imported, so pip compiles no bytecode. Python caches it on first import.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
KERNELS := CMakeLists.txt $(wildcard native/*.* native/*/*.*)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: serve chat test lint benchmark gpu kernels dependencies

serve chat: .venv/built
	$(BIN)/headrace $@ "$(MODEL)" $(ARGS)

test: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(filter native/%,$(KERNELS)) tests/ops/emulator.cpp tests/ops/amx_model.h
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu: .venv/dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

.venv/tools: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headrace needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(INSTALL) scikit-build-core cmake ninja
	@touch $@

# pip uses only one core, so the kernels compile beside it. Installing Headrace itself then finds them up to date.
EXTRA := video
.venv/dev: EXTRA := dev
.venv/built .venv/dev: .venv/tools pyproject.toml $(KERNELS)
	@echo "Installing the dependencies and compiling the kernels; the first time, this takes a few minutes."
	@$(MAKE) --no-print-directory --jobs kernels dependencies EXTRA=$(EXTRA)
	$(INSTALL) --no-build-isolation --no-deps --editable .
	@touch .venv/built $@

kernels:
	$(BIN)/python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build .

dependencies:
	@$(BIN)/python -c "$$LIST_REQUIREMENTS" $(EXTRA) >.venv/requirements.txt
	$(INSTALL) --requirement .venv/requirements.txt
ifeq ($(EXTRA),dev)
	$(INSTALL) --no-deps trl  # The tests need only the released chat templates that it ships.
endif

dependencies: export LIST_REQUIREMENTS := \
	import sys, tomllib; \
	project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], *project["optional-dependencies"][sys.argv[1]], sep="\n")
