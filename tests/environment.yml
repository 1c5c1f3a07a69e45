# The references, real clients and linters that scripts/test and .ci/run use.
name: waybill-test
channels: [conda-forge]
dependencies:
  - python=3.12
  - clang-22
  - clang-tools=22
  - httpx
  - jinja2
  - matplotlib-base
  - mypy
  - numpy
  - openai
  - pillow
  - pip
  - pytest
  - pytest-timeout
  - pytorch-cpu
  - ruff
  - safetensors
  - sentencepiece
  - tokenizers
  - transformers=5.17
  - valkey-server
  - pip:
      - paddlepaddle>=3.3,<4 # Not on conda-forge.
