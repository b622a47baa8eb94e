# conda env create -f environment.yml && conda activate shard-workbench
name: shard-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - jax==0.12.1
      - jaxlib==0.12.1
      - flax==0.12.12
      - optax==0.2.9
      - orbax-checkpoint==0.12.13
      - -e .[dev]
