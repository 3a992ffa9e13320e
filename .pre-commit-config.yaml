# The quick part of `make lint`, with the versions that the Makefile installs. CONTRIBUTING.md has the setup.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: clang-format-19 -i
        language: system
        files: \.(cpp|h|cu|cuh)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(python|benchmarks|examples|tools)/.*\.pyi?$
        pass_filenames: false
      - id: api-reference
        name: API reference
        entry: .venv/bin/python tools/api_reference.py
        language: system
        files: ^(python/|tools/api_reference\.py$|docs/reference\.md$)
        pass_filenames: false
