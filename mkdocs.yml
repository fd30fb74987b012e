# The manual as a site. `scripts/docs` builds it.
# The site loads nothing from other hosts. So it has no web font, and no `repo_url`, with which the
# theme would call the repository's API.
site_name: Budwood
site_description: Hyperparameter tuning and fault-tolerant training for an ordinary training loop.

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  icon:
    logo: material/sprout
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      accent: teal
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      accent: teal
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow

extra_css:
  - site.css

extra:
  generator: false  # This would be a link to the theme's own site.

plugins:
  - search:
      # With this, a search for "tune" finds `bw.tune`, and one for "max_steps" finds `max_steps=9`.
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

# `scripts/docs` also writes the lists in guides/index.md and reference/index.md from this.
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/index.md
      - Getting started:
          - guides/install.md
          - guides/pytorch.md
          - guides/search-space.md
          - guides/early-stopping.md
          - guides/continue-a-run.md
          - guides/debug.md
          - guides/verify.md
      - Your library or tool:
          - guides/cross-validation.md
          - guides/trainer.md
          - guides/lightning.md
          - guides/boosted-trees.md
          - guides/hydra.md
          - guides/programs.md
          - guides/wandb-sweeps.md
          - guides/from-optuna.md
          - guides/from-ray.md
      - Looking at results:
          - guides/read-results.md
          - guides/dashboard.md
          - guides/command-line.md
          - guides/trackers.md
      - More ways to search:
          - guides/noisy-results.md
          - guides/several-objectives.md
          - guides/phases.md
          - guides/reinforcement-learning.md
          - guides/warm-starts.md
          - guides/old-results.md
          - guides/ask-and-tell.md
          - guides/custom-algorithms.md
      - Training at scale:
          - guides/several-workers.md
          - guides/torchrun.md
          - guides/large-data.md
          - guides/parameter-server.md
          - guides/recommender.md
          - guides/slurm.md
          - guides/ray.md
  - Concepts:
      - concepts/runs-and-trials.md
      - concepts/pausing.md
      - concepts/searching.md
      - concepts/processes.md
      - concepts/glossary.md
  - Reference:
      - reference/index.md
      - Functions, classes and commands:
          - reference/api/running.md
          - reference/api/trial.md
          - reference/api/distributions.md
          - reference/api/algorithms.md
          - reference/api/results.md
          - reference/api/workers.md
          - reference/api/torch.md
          - reference/api/integrations.md
          - reference/api/custom-algorithms.md
          - reference/api/errors.md
          - reference/api/command-line.md
      - Trials and their state:
          - reference/training-function.md
          - reference/notes-and-files.md
          - reference/checkpoints.md
          - reference/found-state.md
          - reference/verification.md
      - Runs:
          - reference/continuing.md
          - reference/results.md
          - reference/output.md
          - reference/callbacks.md
          - reference/resources.md
          - reference/workers.md
          - reference/faults.md
          - reference/limits.md
      - Searching:
          - reference/spaces.md
          - reference/searchers.md
          - reference/schedulers.md
          - reference/budgets.md
          - reference/scores.md
          - reference/findings.md
          - reference/objectives.md
          - reference/populations.md
          - reference/warm-starts.md
          - reference/old-results.md
          - reference/tuner.md
          - reference/custom-algorithms.md
      - Several workers and clusters:
          - reference/prepare.md
          - reference/batches.md
          - reference/gradients.md
          - reference/elastic-training.md
          - reference/worker-groups.md
          - reference/parameter-servers.md
          - reference/embeddings.md
          - reference/data-files.md
          - reference/clusters.md
          - reference/cluster-faults.md
          - reference/cluster-security.md
      - Other libraries and programs:
          - reference/frameworks.md
          - reference/searchcv.md
          - reference/boosted-trees.md
          - reference/hydra.md
          - reference/programs.md
          - reference/wandb-sweeps.md
          - reference/command-output.md
  - About:
      - benchmarks.md
      - platforms.md
      - architecture.md
