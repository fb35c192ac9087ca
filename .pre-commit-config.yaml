# Run by prek: `uv run prek run --all-files`, or `uv run prek install` for every commit.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run --no-sync ruff check
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: uv run --no-sync ruff format --check
        language: system
        types: [python]
      - id: ty
        name: ty
        entry: uv run --no-sync ty check
        language: system
        types: [python]
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: uv run --no-sync lint-imports
        language: system
        types: [python]
        pass_filenames: false
