- id: tensorcheck
  name: tensorcheck
  description: Read every value of the checkpoints that a commit changes.
  entry: tensorcheck scan
  language: python
  additional_dependencies: [h5py]
  # Other programs use `.bin` too, so it counts only under the names that training libraries give.
  files: (?i)(\.(safetensors|sft|pt|pth|ckpt|distcp|gguf|onnx|pdparams|pdopt|pdema|pdiparams|npy|npz|pt2|h5|hdf5|keras|msgpack|nemo)|(pytorch|adapter)_[^/]*\.bin|(^|/)\.metadata)(\.index(\.[^./]+)?\.json)?$
  require_serial: true # so that shards are seen together
