# `make demo` and `make test` set everything up. CONTRIBUTING.md lists the other targets.
PYTHON ?= python3
PRESET ?= cpu
BIN := .venv/bin
LIB := $(CURDIR)/build/$(PRESET)/lib
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/build/tools/bin:$(PATH)

.PHONY: demo test lint format install test-install reference peers bench-core FORCE

demo: install
	$(BIN)/llamabind chat $(MODEL) "Why is the sky blue?" --max-tokens 120 </dev/null

test: lint build/tiny/done
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

install: .venv/installed-$(PRESET)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The stamp changes only when the build changed something.
build/$(PRESET)/built: FORCE | $(BIN)/pip
	@PYTHON=$(BIN)/python ./build_lib.sh $(PRESET)
	@[ -f $@ ] && [ -z "$$(find $(LIB) -type f -newer $@)" ] || touch $@

.venv/installed-$(PRESET): build/$(PRESET)/built pyproject.toml cmake/generate_ffi.py
	LLAMABIND_LIB_DIR=$(LIB) $(BIN)/pip install --quiet --editable '.[dev]'
	@rm -f .venv/installed-* && touch $@

# Random two-layer models, one for each kind of memory, from upstream's generator.
build/tiny/done: cmake/pin.json | install
	cmake --build build/$(PRESET) --target test-llama-archs
	mkdir -p build/tiny
	cd $(LIB) && ../test-llama-archs --seed 1 --stdev 0.1 -o $(CURDIR)/build/tiny \
		--arch '^(llama|gpt2|gemma2|mamba|lfm2|qwen35|qwen2vl)$$' >/dev/null 2>&1
	touch $@

test-install: install
	$(BIN)/pytest -m slow tests/test_install.py

build/reference/bin/python:
	$(PYTHON) -m venv build/reference
	build/reference/bin/pip install --quiet torch==2.13.0 transformers sentencepiece protobuf sentence-transformers

reference: install build/reference/bin/python
	build/reference/bin/python tests/reference/generate.py

peers: install
	cmake -S vendor/llama.cpp -B build/peers -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING \
		-DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF
	cmake --build build/peers --target llama-bench llama-server

bench-core: peers
	$(BIN)/python -m benchmarks.core
