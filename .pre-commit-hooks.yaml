- id: tensorcheck
  name: tensorcheck
  description: Read every value of the checkpoints that a commit changes.
  entry: tensorcheck scan
  language: python
  # Other programs use `.bin` too, so it counts only under the names that training libraries give.
  files: (?i)(\.(safetensors|sft|pt|pth|ckpt|distcp|gguf|onnx|pdparams|pdopt|pdema|pdiparams|npy|npz)|(pytorch|adapter)_[^/]*\.bin|(^|/)\.metadata)(\.index(\.[^./]+)?\.json)?$
  require_serial: true # so that shards are seen together
