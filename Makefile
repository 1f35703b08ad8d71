PYTHON ?= python3
PYTEST_FLAGS ?= -q -n 2 --dist loadfile

.PHONY: install demo test test-addons test-install lint

install: .venv/installed

demo: .venv/installed
	.venv/bin/python -m pipelines.demo

test: .venv/installed
	.venv/bin/python -m pytest $(PYTEST_FLAGS)

test-addons: .venv-addons/installed
	.venv-addons/bin/python -m pytest $(PYTEST_FLAGS)

test-install: .venv/installed
	bash .ci/check-install

lint: .venv/installed
	.venv/bin/pip install -q ruff==0.17.8 mypy==2.5.0
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: requirements.txt
.venv-addons/installed: requirements-addons.txt
.venv/installed .venv-addons/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --disable-pip-version-check -r $<
	$(@D)/bin/pip install -q --disable-pip-version-check --no-deps -e .
	touch $@
