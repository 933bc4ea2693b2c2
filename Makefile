# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
DEV ?= .venv-dev
OLDER ?= .venv-older-keras
# "uv pip" works too.
PIP ?= $(@D)/bin/python -m pip
PYTEST = -m pytest --numprocesses 2 --dist loadfile
# Optimising a tiny model's graphs takes far longer than running them.
PLAIN_KERNELS = TF_ENABLE_ONEDNN_OPTS=0 JAX_DISABLE_MOST_OPTIMIZATIONS=1

.PHONY: demo test test-slow test-older-keras lint

demo: $(VENV)/installed
	$(VENV)/bin/python recipes/imagenet.py --model_name ResNet50V2

test: $(DEV)/installed
	$(PLAIN_KERNELS) $(DEV)/bin/python $(PYTEST) -m "not older_keras and not slow"

test-slow: $(DEV)/installed
	$(PLAIN_KERNELS) $(DEV)/bin/python $(PYTEST) -m "slow and not default_kernels and not older_keras"
	$(DEV)/bin/python $(PYTEST) --dist worksteal -m "default_kernels and not older_keras"

# KerasCV and KerasHub do not import on the newest Keras.
test-older-keras: $(OLDER)/installed
	$(OLDER)/bin/python $(PYTEST) -m older_keras

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

$(VENV)/installed: PACKAGE = .
$(DEV)/installed: PACKAGE = .[dev,export,mlflow,wandb,tune]
$(OLDER)/installed: PACKAGE = .[dev,export,keras-cv,keras-hub]
$(VENV)/installed $(DEV)/installed $(OLDER)/installed: setup.cfg
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Needs Python 3.11 or newer: make PYTHON=python3.11')"
	$(PYTHON) -m venv $(@D)
	VIRTUAL_ENV=$(abspath $(@D)) $(PIP) install --quiet --editable "$(PACKAGE)"
	touch $@
