site_name: pm_shuffle
docs_dir: docs
theme:
  name: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warnings: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
markdown_extensions:
  - tables
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
nav:
  - index.md
  - Shuffled data:
      - shuffled/choosing.md
      - shuffled/adjust.md
      - shuffled/priors.md
      - shuffled/models.md
      - shuffled/sampling.md
      - shuffled/mcem.md
      - shuffled/linked-files.md
      - shuffled/methods.md
      - shuffled/real-files.md
      - shuffled/study.md
  - Questionnaires:
      - questionnaires/models.md
      - questionnaires/learning.md
      - questionnaires/blanks.md
      - questionnaires/continuous.md
      - questionnaires/groups.md
      - questionnaires/methods.md
      - questionnaires/real-answers.md
      - questionnaires/studies.md
  - Tutorials:
      - tutorials/shuffled_wages.md
      - tutorials/shuffled_counts.md
      - tutorials/linked_regression.md
      - tutorials/linked_survival.md
      - tutorials/misfit.md
      - tutorials/questionnaire_workflow.md
      - tutorials/questionnaire_groups.md
      - tutorials/linked_questionnaire.md
  - performance.md
  - api.md
  - contributing.md
  - changelog.md
