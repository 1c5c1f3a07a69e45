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
  - pytest-xdist>=3.8
  - pytorch-cpu
  - ruff
  - safetensors
  - sentencepiece
  - tokenizers
  - transformers=5.17
  - valkey-server
  # Mooncake's wheel loads these.
  - libcurl
  - libnuma
  - rdma-core
  - pip:
      - compressed-tensors>=0.21,<0.22
      - mooncake-transfer-engine-non-cuda>=0.3.7,<0.4
      - p2pstore>=0.1.15,<0.2
      - paddlepaddle>=3.3,<4
      - redis
      - renderers>=0.1.12,<0.2
      - sglang-router>=0.3.2,<0.4
