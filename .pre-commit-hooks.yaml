- id: autohalf
  name: autohalf
  description: Fails if autohalf would change a training script.
  entry: autohalf convert --check
  language: python
  # pre-commit appends these to `pip install .`. Converting needs neither torch nor the tuner's packages.
  additional_dependencies: [--no-deps, libcst>=1.8, "tomli; python_version < '3.11'"]
  require_serial: true
  # Entry scripts only: the files that they import are checked through them.
  files: (^|/)(train|finetune|pretrain|main)[^/]*\.(py|ipynb)$
