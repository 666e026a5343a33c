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
    # these builds look for it only under /opt/hostedtoolcache, which a self-hosted runner or a container may not have.
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install tensorcheck
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        INPUTS: ${{ inputs.paths }} ${{ inputs.args }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        package=$GITHUB_ACTION_PATH
        if [[ $INPUTS == *://* ]]; then
          package+="[remote]"
        fi
        "$PYTHON" -m venv "$RUNNER_TEMP/tensorcheck"
        "$RUNNER_TEMP/tensorcheck/bin/pip" install --quiet "$package"
    - id: scan
      name: Scan
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        PATHS: ${{ inputs.paths }}
        ARGS: ${{ inputs.args }}
        REPORT: ${{ inputs.report }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        options=()
        if [[ $ARGS =~ [^[:space:]] ]]; then
          words=$(xargs printf '%s\n' <<< "$ARGS") # heeds quotes, and expands nothing
          mapfile -t options <<< "$words"
        fi
        mapfile -t paths < <(sed 's/\r$//; /^[[:space:]]*$/d' <<< "$PATHS")
        status=0
        "$RUNNER_TEMP/tensorcheck/bin/tensorcheck" scan --format github ${REPORT:+-o "$REPORT"} "${options[@]}" \
          -- "${paths[@]}" || status=$?
        verdicts=(pass fail)
        echo "verdict=${verdicts[status]:-incomplete}" >> "$GITHUB_OUTPUT"
        exit "$status"
