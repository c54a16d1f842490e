site_name: shardstream
site_dir: build/manual
# Links then work when the pages are opened as local files.
use_directory_urls: false

hooks:
  - tools/manual_hooks.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Static analysis only, so that the build does not import torch.
            allow_inspection: false
            heading_level: 3
            merge_init_into_class: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.superfences

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

not_in_nav: |
  /examples/
  /LICENSE.md

nav:
  - Start:
      - index.md
      - installing.md
      - terms.md
      - troubleshooting.md
      - moving.md
  - Guides:
      - translation.md
      - instruction-tuning.md
      - preferences.md
      - embeddings.md
      - filter-and-distil.md
      - many-gpus.md
  - Writing:
      - writing.md
      - inputs.md
      - chats.md
      - tokenizers.md
      - storage.md
  - Reading:
      - reading.md
      - layouts.md
      - mixing.md
      - augmenting.md
      - streams.md
      - training.md
      - models.md
  - Reference:
      - api.md
      - cli.md
      - format.md
      - benchmarks.md
      - architecture.md
      - changelog.md
