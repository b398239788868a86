# `make docs` copies the pages into build/pages in the repository's layout, so that their relative links hold there too.
site_name: mhc-transformers
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - docs/converting.md
      - docs/kinds.md
      - docs/commands.md
      - docs/data.md
      - docs/training.md
      - docs/pretraining.md
      - docs/study.md
      - docs/scaling.md
      - docs/native.md
      - docs/inspecting.md
      - docs/deploying.md
      - docs/connections.md
  - Reference:
      - docs/api.md
      - docs/maths.md
      - docs/families.md
      - docs/quality.md
      - docs/performance.md
      - Model card: model_card.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - docs/internals.md
      - tools/ptxrun/README.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members: false
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
