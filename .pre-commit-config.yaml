# These use the tools of the active environment, so they are the versions that CI pins.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, entry: ruff check --fix, language: system, types_or: [python, pyi] }
      - { id: format, name: format, entry: ruff format, language: system, types_or: [python, pyi] }
      - { id: mypy, name: mypy, entry: mypy, language: system, files: ^imrl/, pass_filenames: false }
      - { id: layers, name: layers, entry: lint-imports, language: system, files: ^imrl/, pass_filenames: false }
