site_name: tf_crobust
site_dir: build/site
exclude_docs: "*.py*"
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/show_settings.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
nav:
  - Start here: index.md
  - installing.md
  - tutorial.md
  - glossary.md
  - transforms.md
  - evaluation.md
  - models.md
  - mistakes.md
  - attacks.md
  - proofs.md
  - verifying.md
  - training.md
  - hardening.md
  - gates.md
  - data.md
  - tuning.md
  - studies.md
  - devices.md
  - first_gpu.md
  - gpu_benchmark.md
  - extending.md
  - architecture.md
  - api.md
  - formats.md
  - results.md
  - benchmarks.md
  - theory.md
