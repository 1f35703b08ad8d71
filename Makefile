PYTHON ?= python3
PYTEST_FLAGS ?= -q -n 2 --dist loadfile

.PHONY: install demo test test-slow test-addons test-lowest test-extras test-install lint docs

install: .venv/installed

demo: .venv/installed
	.venv/bin/python -m pipelines.demo

test: .venv/installed
	.venv/bin/python -m pytest $(PYTEST_FLAGS) -m "not slow"

test-slow: .venv/installed
	.venv/bin/python -m pytest $(PYTEST_FLAGS) -m slow

test-addons: .venv-addons/installed
	.venv-addons/bin/python -m pytest $(PYTEST_FLAGS) -m "not slow" $(ADDONS_TESTS)

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python -m pytest -q -m "not slow" tests/data/test_tfds.py \
	  tests/evaluation/test_adversarial.py::test_a_plain_folder_gives_stability_and_never_an_accuracy \
	  tests/defenses/test_fit.py::test_data_sets_one_hot_labels_and_callbacks

test-extras: .venv-extras/installed
	.venv-extras/bin/python -m pytest -q tests/data/test_loaders.py tests/models/test_backends.py tests/models/test_disguises.py tests/models/test_hub.py tests/training/test_pytorch.py tests/proofs/test_conformance.py tests/proofs/test_libraries.py tests/proofs/test_random_graphs.py tests/test_portable.py tests/test_chosen_mistakes.py::test_every_back_end_follows_the_threshold

test-install: .venv/installed
	bash .ci/check-install

lint: .venv/installed
	.venv/bin/pip install -q ruff==0.17.8 mypy==2.5.0 import-linter==2.18
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

docs: .venv/installed
	.venv/bin/pip install -q mkdocs==1.6.1 mkdocstrings==1.0.8 mkdocstrings-python==2.0.12
	.venv/bin/mkdocs build --strict --quiet

.venv/installed: requirements.txt
.venv-addons/installed: requirements-addons.txt
.venv-lowest/installed: requirements-lowest.txt
# Most of what these install is never imported.
.venv-extras/installed .venv-lowest/installed: PIP_FLAGS = --no-compile
.venv-extras/installed: requirements-extras.txt requirements.txt
.venv/installed .venv-addons/installed .venv-lowest/installed .venv-extras/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --disable-pip-version-check $(PIP_FLAGS) -r $<
	$(@D)/bin/pip install -q --disable-pip-version-check --no-deps -e .
	touch $@
