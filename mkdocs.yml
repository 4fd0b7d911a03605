site_name: jaxlm
site_description: Classic language models as pure JAX functions
use_directory_urls: false # so that the site also opens from a folder, without a server
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  mkdocs_hooks.py
  __pycache__/

nav:
  - index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - from-kenlm.md
      - corpora.md
      - tokenizers.md
      - ngram.md
      - pruning.md
      - compact.md
      - counts.md
      - suffixes.md
      - loglinear.md
      - neural.md
      - triggers.md
      - topics.md
      - mixtures.md
      - own-models.md
      - inference.md
      - comparing.md
      - calibration.md
      - plots.md
      - decoding.md
      - fusion.md
      - ranking.md
      - classifier.md
      - correction.md
      - compression.md
      - scaling.md
      - accelerators.md
      - bench.md
      - benchmark-suite.md
  - Reference:
      - cli.md
      - Python API:
          - api.md
          - api-ngram.md
          - api-neural.md
          - api-mixtures.md
          - api-suffixes.md
          - api-bench.md
      - text.md
      - arpa.md
      - formats.md
      - glossary.md
      - benchmarks.md
      - benchmark-tables.md
      - CHANGELOG.md
  - Design: design.md

# `mkdocs build --strict` fails on any warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer]

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            # Members that only jaxlm's own modules use. tests/test_public_api.py reads this list.
            filters:
              - "!^_"
              - "!^tree_(un)?flatten$"
              - "!^(fast_sampler|score_by_parts|learnt_unknown|least_log_probs|min_blocked_batch|factors)$"
              - "!^(from_host|peek_model|scorer|score_part|classify_batches|check_numbering)$"
              - "!^(from_strings|encode_documents|encode_marking_unknown|encode_sentence|complete|normalizer)$"
              - "!^(documents|fixed_tokenizer|id_tokenizer|can_infer_size|given)$"
              - "!^(divide_by_totals|log_totals|is_packed|can_afford|reason_to_drop)$"
              - "!^(indexes|levels|stored_log_probs|log_backoffs|network|ngrams|suffixes|has_optax_optimizer)$"
            heading_level: 3
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
