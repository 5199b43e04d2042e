# `make docs` copies the pages and examples into build/pages, so that their links work there as they do here.
site_name: llamabind
docs_dir: build/pages
site_dir: dist/manual
strict: true
theme:
  name: material
  font: false
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [griffe_typingdoc]
            filters: ["!^_"]
            docstring_options: {warnings: false}
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - README.md
  - Guide:
      - docs/install.md
      - docs/engine.md
      - docs/messages.md
      - docs/structured.md
      - docs/tools.md
      - docs/cache.md
      - docs/scheduling.md
      - docs/determinism.md
      - docs/embeddings.md
      - docs/multimodal.md
      - docs/models.md
      - docs/gpus.md
      - docs/core.md
      - docs/commands.md
      - docs/server.md
      - docs/ollama.md
      - docs/frameworks.md
      - docs/recipes.md
      - docs/testing.md
      - docs/deployment.md
      - docs/migrating.md
      - docs/troubleshooting.md
  - Reference:
      - docs/api.md
      - docs/cli.md
      - docs/errors.md
      - docs/limits.md
      - docs/formats.md
      - docs/performance.md
  - Development:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/pin.md
