name: tensorcheck
description: Read every value of safetensors checkpoints, and fail if one is not sound.
branding:
  icon: check-circle
  color: green

inputs:
  paths:
    description: Files, indexes or folders to scan, one to a line.
    default: .
  args:
    description: More options for `tensorcheck scan`, quoted as in a shell.
    default: ""
  report:
    description: A report to write. Its name ends in .json, .jsonl, .csv, .xml or .sarif.
    default: ""

outputs:
  verdict:
    description: pass, fail or incomplete
    value: ${{ steps.scan.outputs.verdict }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install tensorcheck
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/tensorcheck"
        "$RUNNER_TEMP/tensorcheck/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
    - id: scan
      name: Scan
      shell: bash
      env:
        PATHS: ${{ inputs.paths }}
        ARGS: ${{ inputs.args }}
        REPORT: ${{ inputs.report }}
      run: |
        options=()
        if [[ $ARGS =~ [^[:space:]] ]]; then
          words=$(xargs printf '%s\n' <<< "$ARGS") # heeds quotes, and expands nothing
          mapfile -t options <<< "$words"
        fi
        mapfile -t paths < <(sed '/^[[:space:]]*$/d' <<< "$PATHS")
        status=0
        "$RUNNER_TEMP/tensorcheck/bin/tensorcheck" scan --format github ${REPORT:+-o "$REPORT"} "${options[@]}" \
          -- "${paths[@]}" || status=$?
        verdicts=(pass fail)
        echo "verdict=${verdicts[status]:-incomplete}" >> "$GITHUB_OUTPUT"
        exit "$status"
