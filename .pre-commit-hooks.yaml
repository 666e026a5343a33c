- id: tensorcheck
  name: tensorcheck
  description: Read every value of the safetensors checkpoints that a commit changes.
  entry: tensorcheck scan
  language: python
  files: (?i)\.safetensors(\.index(\.[^./]+)?\.json)?$
  require_serial: true # so that shards are seen together
