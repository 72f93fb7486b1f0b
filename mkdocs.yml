site_name: ude
site_description: Universal differential equations in JAX
strict: true
use_directory_urls: false
hooks: [scripts/manual.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, { toc: { permalink: true } }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: { warnings: false }
            extensions: [scripts/manual.py:JoinedNames]
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - docs/tutorial.md
  - Fit a model:
      - docs/config.md
      - docs/data.md
      - docs/dosing.md
      - docs/observations.md
      - docs/cli.md
      - docs/fitting.md
      - docs/uncertainty.md
      - docs/discovery.md
      - docs/comparing.md
      - docs/petab.md
  - Solve equations:
      - docs/solving.md
      - docs/diffrax.md
      - docs/switches.md
      - docs/events.md
      - docs/noise.md
      - docs/delays.md
      - docs/fused.md
      - docs/scaling.md
  - Analyse:
      - docs/attractors.md
      - docs/residuals.md
      - docs/spectra.md
      - docs/extremes.md
  - Notebooks:
      - Hare and lynx: notebooks/1_hare_lynx.md
      - A Lorenz ensemble: notebooks/2_lorenz_ensemble.md
      - A drug study: notebooks/3_drug_study.md
      - Your own loop: notebooks/4_own_loop.md
      - Latent ODE, CDE and sampler: notebooks/5_from_diffrax.md
  - Reference:
      - docs/api.md
      - docs/methods.md
      - docs/performance.md
      - docs/results.md
      - docs/limits.md
      - docs/architecture.md
      - CHANGELOG.md
      - configs/data/NOTICE.md
