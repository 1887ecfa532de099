PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# More extras for the tests, with commas between them: make test-all EXTRAS=oracles,nvrtc
EXTRAS ?=

# CUDA is the extra that suits this machine: cuda13, cuda12, or nothing. CUDA 13 needs a driver that runs it, and cards
# of compute capability 7.5 or more.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version: *\([0-9]*\).*/\1/p')
OLD_CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | awk '/^[0-9]+\.[0-9]/ && $$1 < 7.5')
ifeq ($(filter-out 9 10 11,$(DRIVER_CUDA)),)
CUDA :=
else ifneq ($(filter 12,$(DRIVER_CUDA))$(OLD_CARDS),)
CUDA := cuda12
else
CUDA := cuda13
endif

comma := ,
# A file in the virtual environment notes each set of extras that has been installed.
installed = $(VENV)/installed-$(1)$(if $(CUDA),$(comma)$(CUDA))

.PHONY: demo test test-all lint

demo: $(call installed,fast$(comma)hub)
	$(BIN)/python examples/train_yolov1.py

test_extras := fast$(comma)test$(if $(EXTRAS),$(comma)$(EXTRAS))

test: $(call installed,$(test_extras))
	$(BIN)/python -m pytest -n 2 -m "not slow"

test-all: $(call installed,$(test_extras))
	$(BIN)/python -m pytest -n 2

lint: $(call installed,test$(comma)lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find minidl detection examples -name '*.cu' -o -name '*.cuh')

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "minidl needs Python 3.14 or newer: make PYTHON=python3.14")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	@touch $@
