site_name: funnelrank
site_description: One ranking model for many goals, from Parquet logs, on a laptop or a cluster.
use_directory_urls: false
theme:
  font: false  # or each page would fetch its fonts from Google
  features: [content.code.copy, navigation.sections, navigation.footer]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
nav:
  - index.md
  - install.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/data.md
      - guides/model.md
      - guides/cluster.md
      - guides/kubernetes.md
      - guides/serving.md
      - guides/daily.md
      - guides/speed.md
  - Measurements:
      - speed.md
      - quality.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/job.md
      - reference/job-syntax.md
      - reference/recipe.md
      - reference/prepare.md
      - reference/counters.md
      - reference/data.md
      - reference/checks.md
      - reference/tasks.md
      - reference/models.md
      - reference/training.md
      - reference/metrics.md
      - reference/tuning.md
      - reference/score.md
      - reference/gate.md
      - reference/cycle.md
      - reference/serving.md
      - reference/http.md
      - reference/state.md
      - reference/storage.md
      - reference/kubernetes.md
      - reference/monitoring.md
      - reference/simulator.md
      - reference/formats.md
  - Design:
      - architecture.md
      - decisions.md
      - credits.md
