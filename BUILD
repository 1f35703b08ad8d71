# Python and its packages come from PATH: activate a venv first. See docs/installing.md.

package(default_visibility = ["//visibility:public"])

VERBS = [
    "check",
    "demo",
    "evaluate",
    "export",
    "report",
    "selftest",
    "study",
    "theory",
    "train",
    "tune",
    "verify",
]

py_library(
    name = "library",
    srcs = glob(["tf_crobust/**/*.py"]),
    data = glob([
        "tf_crobust/models/shipped/*.flags",
        "tf_crobust/models/shipped/*.json",
        "tf_crobust/models/shipped/*.keras",
        "tf_crobust/models/shipped/earlier/*.keras",
        "tf_crobust/report/*.html",
    ]),
    imports = ["."],
)

py_library(
    name = "programs",
    srcs = glob(["pipelines/*.py"]),
    data = glob(["pipelines/flags/*.flags"]),
    deps = [":library"],
)

# Bazel runs a main file as a script, where the pipelines' relative imports would fail.
[genrule(
    name = verb + "_launcher",
    outs = [verb + "_main.py"],
    cmd = "echo 'from pipelines.%s import run; run()' > $@" % verb,
) for verb in VERBS]

[py_binary(
    name = verb,
    srcs = [verb + "_main.py"],
    legacy_create_init = False,
    main = verb + "_main.py",
    deps = [":programs"],
) for verb in VERBS]

genrule(
    name = "pytest_launcher",
    outs = ["pytest_main.py"],
    # The processes that tests fork import this file again.
    cmd = "echo 'if __name__ == \"__main__\": import pytest; raise SystemExit(pytest.main())' > $@",
)

TESTS = {
    area: glob(["tests/%s/test_*.py" % area])
    for area in ("attacks", "data", "defenses", "evaluation", "models", "pipelines", "proofs", "report", "runtime", "store", "study", "theory", "training", "tuning")
}

[py_test(
    name = area + "_test",
    timeout = "long",
    srcs = ["pytest_main.py"] + glob([
        "benchmarks/**/*.py",
        "tests/**/*.py",
    ]),
    args = [
        "-q",
        "-p no:cacheprovider",
    ] + paths,
    data = ["pyproject.toml"] + glob([
        "README.md",
        "docs/*.md",
        "tests/store/*.tar.xz",
    ]),
    legacy_create_init = False,
    main = "pytest_main.py",
    deps = [":programs"],
) for area, paths in TESTS.items() + [("core", glob(["tests/test_*.py"]))]]
