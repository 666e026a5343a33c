name: tensorcheck
description: Read every value of model checkpoints, and fail if one is not sound.
branding:
  icon: check-circle
  color: green

inputs:
  paths:
    description: Files, indexes, folders or URLs to scan, one to a line.
    default: .
  args:
    description: More options for `tensorcheck scan`, quoted as in a shell.
    default: ""
  report:
    description: A report to write. Its name ends in .json, .jsonl, .csv, .xml, .sarif or .html.
    default: ""

outputs:
  verdict:
    description: pass, fail or incomplete
    value: ${{ steps.scan.outputs.verdict }}

runs:
  using: composite
  steps:
    # The job's later steps keep their own Python. So each step here must itself tell the loader where libpython is:
    # on Linux they look for it only under /opt/hostedtoolcache, which a self-hosted runner or a container may not have.
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install tensorcheck
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        SCRIPTS: ${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}
        INPUTS: ${{ inputs.paths }} ${{ inputs.args }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        extras=hdf5,jax
        if [[ $INPUTS == *://* ]]; then
          extras+=,remote
        fi
        "$PYTHON" -m venv "$RUNNER_TEMP/tensorcheck"
        "$RUNNER_TEMP/tensorcheck/$SCRIPTS/pip" install --quiet "${GITHUB_ACTION_PATH}[$extras]"
    - id: scan
      name: Scan
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        SCRIPTS: ${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}
        PATHS: ${{ inputs.paths }}
        ARGS: ${{ inputs.args }}
        REPORT: ${{ inputs.report }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        read_lines() { # macOS has bash 3, which lacks mapfile
          lines=()
          while IFS= read -r line; do
            if [[ $line =~ [^[:space:]] ]]; then lines+=("${line%$'\r'}"); fi
          done <<< "$1"
        }
        words=$(xargs printf '%s\n' <<< "${ARGS//$'\r'/}") # heeds quotes, and expands nothing
        read_lines "$words"
        options=("${lines[@]}")
        read_lines "$PATHS"
        status=0
        "$RUNNER_TEMP/tensorcheck/$SCRIPTS/tensorcheck" scan --format github ${REPORT:+-o "$REPORT"} "${options[@]}" \
          -- "${lines[@]}" || status=$?
        verdicts=(pass fail)
        echo "verdict=${verdicts[status]:-incomplete}" >> "$GITHUB_OUTPUT"
        exit "$status"
