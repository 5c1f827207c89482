site_name: SymmForce
site_description: Machine-learning force fields from a few DFT frames
strict: true
use_directory_urls: false
hooks:
  - scripts/manual_site.py
theme:
  name: readthedocs
  highlightjs: false
extra_css:
  - site.css
markdown_extensions:
  - toc:
      permalink: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - tutorial.md
      - terms.md
  - Make a model:
      - data.md
      - training.md
      - borrowing.md
      - learning.md
      - dft.md
      - uncertainty.md
      - charges.md
  - Simulate:
      - building.md
      - dynamics.md
      - analysis.md
  - Get a number:
      - properties.md
      - rates.md
      - free-energies.md
      - melting.md
      - conductivity.md
  - Use it elsewhere:
      - python.md
      - parallel.md
      - gpu.md
      - programs.md
  - Look it up:
      - reference.md
      - model.md
      - benchmarks.md
      - formats.md
      - architecture.md
      - changelog.md
