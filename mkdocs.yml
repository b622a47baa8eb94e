# `make docs` builds the site. A dead link, or a page that is missing from `nav`, fails the build.
site_name: Shard workbench
docs_dir: build/site-source
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.tabs, content.code.copy]
plugins:
  - search:
      separator: '[\s\-,.:=\[\]()"`/]+'  # so that `per_matrix` finds `wb.per_matrix(`
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Home: README.md
  - Tutorials:
      - docs/notebooks.md
      - 16 How should I shard it?: notebooks/16_how_should_i_shard.md
      - 14 Why is it slow?: notebooks/14_why_is_it_slow.md
      - 01 Meshes and specs: notebooks/01_meshes_and_specs.md
      - 02 Reshards: notebooks/02_reshards.md
      - 06 All-reduce: notebooks/06_all_reduce.md
      - 03 Sharded Muon: notebooks/03_sharded_muon.md
      - 10 Sweeps: notebooks/10_sweep_point.md
      - 11 Your own optimizer: notebooks/11_try_your_own_optimizer.md
      - 00 Quickstart: notebooks/00_quickstart.md
      - 04 Pause and resume: notebooks/04_pause_and_resume.md
      - 05 Surviving failures: notebooks/05_surviving_failures.md
      - 08 Your own model: notebooks/08_your_own_model.md
      - 09 Fine-tuning: notebooks/09_fine_tune.md
      - 12 Your own task: notebooks/12_your_own_task.md
      - 07 Sizing a run: notebooks/07_sizing_a_run.md
      - 13 Long rows and experts: notebooks/13_long_rows_and_experts.md
      - 15 Pipelines: notebooks/15_pipelines.md
  - How-to guides:
      - docs/how-to/shard-a-step.md
      - docs/how-to/find-a-mistake.md
      - docs/how-to/verify-a-step.md
      - docs/how-to/read-a-trace.md
      - docs/how-to/guard-a-step.md
      - docs/how-to/plan-a-run.md
      - docs/how-to/use-muon.md
      - docs/how-to/write-an-optimizer.md
      - docs/how-to/fine-tune.md
      - docs/how-to/slurm.md
      - docs/how-to/recover.md
  - Reference:
      - docs/glossary.md
      - docs/api.md
      - docs/commands.md
      - docs/config.md
      - docs/data.md
      - docs/models.md
      - docs/long-rows.md
      - docs/pipelines-and-experts.md
      - docs/optimizers.md
      - docs/extending.md
      - docs/audit.md
      - docs/diagnose.md
      - docs/checkpoints.md
      - docs/run-directory.md
      - docs/steering.md
      - docs/remote.md
      - docs/clusters.md
      - CHANGELOG.md
  - Design:
      - docs/architecture.md
      - docs/internals.md
      - docs/estimates.md
      - docs/performance.md
