- id: autohalf
  name: autohalf
  description: Fails if autohalf would change a training script.
  entry: autohalf convert --check
  language: python
  require_serial: true
  # Entry scripts only: the files that they import are checked through them.
  files: (^|/)(train|finetune|pretrain|main)[^/]*\.(py|ipynb)$
