# What the system tests run the workbench under, or compare it with. None of it is a dependency.
# The Makefile adds the workbench and transformers with pip.
name: workbench-test-tools
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - numpy=2.5
  - pytorch-cpu=2.13
  - llama.cpp=9222=cpu*
  - openmpi=5.0
  - pip
  - seaweedfs=4.18
