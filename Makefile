# `make demo` and `make test` set everything up. `make help` lists the other targets.
PYTHON ?= python3
PRESET ?= cpu
GPU ?= cuda
GPU_PYTHON ?= 3.12
WHEELS ?= wheelhouse
BIN := .venv/bin
LIB := $(CURDIR)/build/$(PRESET)/lib
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/build/tools/bin:$(PATH)

# $(call environment,NAME) creates the virtual environment build/NAME, and installs the target's PACKAGES in it.
# The first of PACKAGES is this project. They are not an argument, because make splits arguments at commas.
# Files are copied, because NLTK, which LlamaIndex uses, refuses the hard links that uv makes by default.
define environment
$(BIN)/pip install --quiet uv
$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/$1
LLAMABIND_LIB_DIR=$(LIB) $(BIN)/uv pip install --quiet --link-mode copy --python build/$1 --editable $(PACKAGES) pytest pytest-timeout hypothesis psutil httpx pandas
endef

.PHONY: FORCE demo help install test test-fast test-slow lint format api docs soak sanitize reference \
	test-examples test-floors test-sdks test-frameworks test-ollama test-transformers \
	test-portable test-vulkan test-cuda test-windows test-arm test-clang test-vnni gpu-pack gpu-check \
	wheel test-wheel index move-pin test-workflows peers bench bench-quick

demo: install
	$(BIN)/llamabind chat $(MODEL) "Why is the sky blue?" --max-tokens 120 </dev/null

# This prints the tables of CONTRIBUTING.md, so that there is only one list of targets.
help:
	@awk -F ' *[|] *' '/^### /{sub(/### /, ""); print "\n" $$0} /^[|] `make/{gsub(/`|make |[][]|[(]docs[^)]*[)]/, ""); printf "  %-40s %s\n", $$2, $$3}' CONTRIBUTING.md

test: lint build/tiny/done
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow and not alone'
	$(BIN)/pytest -m alone

FAST := tests/backend tests/capi tests/core/test_context.py tests/core/test_sampler.py tests/core/test_state.py \
	tests/engine/cache tests/engine/test_adapters.py tests/engine/test_scheduler.py tests/files/test_local.py \
	tests/gpu/test_faults.py tests/server/test_tables.py tests/test_promises.py tests/test_text.py
test-fast: build/tiny/done
	HF_HUB_OFFLINE=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --tiny-only $(FAST)

test-slow: build/tiny/done
	$(if $(TESTS),,$(error Name the tests to run, as in TESTS=tests/test_hosts.py. CONTRIBUTING.md lists them))
	$(BIN)/pytest -m slow $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.cli_reference --check

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

install: .venv/installed-$(PRESET)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The stamp file is touched only when a library changed, so that pip does not reinstall on every run.
build/$(PRESET)/built: FORCE | $(BIN)/pip
	@PYTHON=$(BIN)/python ./build_lib.sh $(PRESET)
	@[ -f $@ ] && [ -z "$$(find $(LIB) -type f -newer $@)" ] || touch $@

.venv/installed-$(PRESET): build/$(PRESET)/built pyproject.toml cmake/generate_ffi.py
	LLAMABIND_LIB_DIR=$(LIB) $(BIN)/pip install --quiet --editable '.[dev,server]'
	@rm -f .venv/installed-* && touch $@

# llama.cpp's generator makes two-layer models with random weights, one for each kind of KV cache or recurrent state.
build/tiny/done: cmake/pin.json tests/tiny.py | install
	cmake --build build/$(PRESET) --target test-llama-archs
	$(BIN)/python -m tests.tiny build/$(PRESET)/test-llama-archs build/tiny
	touch $@

# Each of these builds its backend's wheel, and tests it in a separate environment.
test-vulkan test-cuda: test-%: build/tiny/done
	tests/platforms/build.sh $*
	$(BIN)/pytest -m slow tests/platforms/test_$*.py

# The compilers are named as CMake names them, so that ccache serves both builds.
wheel: | $(BIN)/pip
	CC=$${CC:-cc} CXX=$${CXX:-c++} LLAMABIND_BACKEND=cpu PYTHON=$(BIN)/python release/build_wheel.sh

test-wheel: build/tiny/done wheel
	$(BIN)/pytest -m slow tests/platforms/test_index.py
	PYTHON=$(BIN)/python release/test_wheel.sh build/release-cpu/repaired/*.whl

test-portable: build/tiny/done wheel peers
	$(BIN)/pytest -m slow tests/platforms/test_portable.py

test-workflows:
	bash -c 'source tests/platforms/tools.sh; [ -d build/linters ] || conda_create "$$PWD/build/linters" actionlint shellcheck'
	PATH=$(CURDIR)/build/linters/bin:$$PATH actionlint
	build/linters/bin/shellcheck --external-sources release/*.sh tests/platforms/*.sh .ci/run

index:
	$(PYTHON) release/make_index.py $(WHEELS) dist/index $(if $(WHEEL_URL),--url $(WHEEL_URL))

test-windows test-arm test-clang test-vnni: test-%: build/tiny/done
	tests/platforms/$*.sh

# This tests with the oldest release of each dependency that pyproject.toml allows.
# It leaves out test_callables.py, whose MCP SDK needs a newer uvicorn.
test-floors: build/tiny/done
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/floors
	LLAMABIND_LIB_DIR=$(LIB) $(BIN)/uv pip install --quiet --python build/floors --resolution lowest-direct \
		--editable '.[server]'
	$(BIN)/uv pip freeze --quiet --exclude-editable --python build/floors | grep -v -i '^pydantic\|^typing\|^docstring' >build/floors/held.txt
	$(BIN)/uv pip install --quiet --python build/floors --constraint build/floors/held.txt \
		pip 'anthropic<2.26' celery flask gevent mcp ollama opentelemetry-sdk pandas httpx hypothesis jinja2 'openai<3.77' psutil pydantic pytest pytest-timeout 'tokenizers<1' uv wheel
	build/floors/bin/python -m pytest --ignore tests/test_install.py --ignore tests/chat/test_callables.py $(TESTS)

gpu-pack: install
	$(BIN)/python -m tests.gpu.pack $(GPU_PYTHON)

# This target has no prerequisites, because the others need a network.
gpu-check:
	$(PYTHON) -m tests.gpu.check $(GPU) $(if $(MINUTES),--minutes $(MINUTES))

soak: build/tiny/done
	$(BIN)/pytest -m slow tests/test_soak.py tests/engine/test_machine.py tests/core/test_interrupts.py \
		tests/files/test_headers.py tests/kernels

# Two tests are left out, because the sanitizer delays the reuse of freed memory and slows a grammar past its time limit.
# Python itself is not instrumented, so the runtime is preloaded, and its own leaks are not counted.
sanitize: build/tiny/done
	./build_lib.sh sanitize
	LLAMABIND_LIB_DIR=$(CURDIR)/build/sanitize/lib ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	$(BIN)/pytest tests/core/test_lifetime.py tests/backend/test_hazards.py tests/core/test_sampler.py \
		tests/core/test_state.py tests/engine/cache/test_prefix_cache.py tests/chat/test_reasoning.py tests/engine/speculation/test_mtp.py \
		tests/engine/test_harm.py tests/engine/test_machine.py tests/engine/prepare/test_bounds.py \
		tests/embed/test_reranker.py tests/kernels -k 'not memory_threads_and_files_flat and not a_thousand_names'

# The two variables keep Ray on loopback.
test-examples: PACKAGES = '.[server]' 'ray[serve,data]' celery flask openai
test-examples: install
	$(call environment,ray)
	RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 build/ray/bin/python -m pytest -m slow tests/test_examples.py

test-sdks: PACKAGES = '.[server]' anthropic ollama openai
test-sdks: build/tiny/done
	$(call environment,sdks)
	build/sdks/bin/python -m pytest tests/server

# The frameworks pin their own versions of the SDKs. The two variables turn their telemetry off.
test-frameworks: PACKAGES = '.[server]' langchain langchain-ollama langchain-openai llama-index-llms-openai-like \
	llama-index-embeddings-openai-like 'pydantic-ai-slim[openai]' openai-agents instructor
test-frameworks: install
	$(call environment,frameworks)
	OTEL_SDK_DISABLED=true LANGSMITH_TRACING=false build/frameworks/bin/python -m pytest -m slow tests/frameworks

test-ollama: install
	bash -c 'source tests/platforms/tools.sh; [ -d build/ollama ] || conda_create "$$PWD/build/ollama" "ollama=0.24.0=cpu*"'
	PATH=$(CURDIR)/build/ollama/bin:$$PATH $(BIN)/pytest -m slow tests/frameworks/test_real_ollama.py

test-transformers: TESTS = tests/files/test_upstream.py tests/embed tests/multimodal tests/test_evaluation.py
test-transformers: PACKAGES = '.[convert,server]' torchvision peft 'lm-eval[api]' sentence-transformers
test-transformers: install
	$(call environment,convert)
	build/convert/bin/python -m pytest -m slow $(TESTS)

build/reference/bin/python:
	$(PYTHON) -m venv build/reference
	build/reference/bin/pip install --quiet torch==2.13.0 transformers sentencepiece protobuf sentence-transformers

api: install
	$(BIN)/python -m tests.public_api
	$(BIN)/python -m tests.cli_reference

# The tests run in a new make process, which sees the new pin.
move-pin: install
	$(BIN)/python cmake/move_pin.py $(REF)
	$(MAKE) test

build/docs-env/bin/mkdocs: pyproject.toml
	$(PYTHON) -m venv build/docs-env
	build/docs-env/bin/pip install --quiet griffe-typingdoc 'mkdocs<2' mkdocs-material 'mkdocstrings[python]' ruff
	touch $@

docs: build/docs-env/bin/mkdocs
	rm -rf build/pages && mkdir -p build/pages && cp -r README.md CHANGELOG.md CONTRIBUTING.md docs examples build/pages
	PATH=$(CURDIR)/build/docs-env/bin:$$PATH mkdocs build --quiet

reference: install build/reference/bin/python
	build/reference/bin/python tests/reference/generate.py

peers: install
	cmake -S vendor/llama.cpp -B build/peers -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING \
		-DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF $(PEER_OPTIONS) \
		-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/benchmarks/peers.cmake -DGGML_CUDA=$(if $(filter cuda,$(PRESET)),ON,OFF)
	cmake --build build/peers --target llama-bench llama-server

build/bench-env/bin/python:
	$(PYTHON) -m venv build/bench-env
	CMAKE_ARGS=-DLLAMA_BUILD=OFF build/bench-env/bin/pip install --quiet llama-cpp-python==0.3.38 xllamacpp \
		dasllama==0.6.6 onnxruntime 'tokenizers<1'

bench: peers build/bench-env/bin/python
	./build_lib.sh portable
	for module in cpu kernels attention accuracy photo mapping embed service portable engine core overheads sharing boundaries; do $(BIN)/python -m benchmarks.$$module || exit; done

bench-quick: peers build/bench-env/bin/python
	QUICK=1 ROUNDS=2 $(BIN)/python -m benchmarks.cpu
