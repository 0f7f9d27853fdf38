name: Build
run-name: Build / ${{ inputs.kernel_name }} / mode=${{ inputs.mode }} / request=${{ inputs.dispatch_key }}

on:
  workflow_dispatch:
    inputs:
      kernel_name:
        description: The kernel
        required: true
      head_sha:
        description: The commit to build
        required: true
      backends:
        description: Joined by commas
        default: cpu,cuda,rocm,xpu
      upload:
        description: '"false" builds without uploading'
        default: "true"
      repo_prefix:
        description: The owner on the Hub
        required: true
      target_branch:
        description: The branch on the Hub; by default the kernel's version
      mode:
        description: For the run's title
        default: release
      dispatch_key:
        description: For the run's title, by which the bot finds it
      pr_number:
        description: For the record
      bot_comment_id:
        description: For the record

permissions:
  contents: read

# A login shell activates the micromamba environment.
defaults:
  run:
    shell: bash -el {0}

# Inputs reach scripts only as variables.
env:
  KERNEL: ${{ inputs.kernel_name }}[${{ inputs.backends }}]

jobs:
  # Runs a pull request's code, so it has no secret, and uses no cache that a later run would trust.
  build:
    name: ${{ matrix.cpu }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { cpu: x86_64, runner: ubuntu-24.04 }
          - { cpu: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ inputs.head_sha }}
          persist-credentials: false
      # scripts/portable-wheel installs its own GCC.
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: toolchain
          create-args: cmake=4.4
      - name: Build the library
        env:
          COMMIT: ${{ inputs.head_sha }}
        run: |
          test "$(git rev-parse HEAD)" = "$COMMIT"
          python3 -m venv .venv
          PYTHON=.venv/bin/python scripts/portable-wheel dist
          .venv/bin/pip install --quiet --extra-index-url https://download.pytorch.org/whl/cpu "$(echo dist/*.whl)"
      - name: Check it, and pack the kernel
        run: |
          .venv/bin/tilewright check --device cpu
          .venv/bin/tilewright build --out variants -- "$KERNEL"
      - uses: actions/upload-artifact@v7
        with:
          name: variants-${{ matrix.cpu }}
          path: variants
          # PyTorch has neither ROCm nor XPU on aarch64.
          if-no-files-found: ${{ matrix.cpu == 'x86_64' && 'error' || 'ignore' }}
          retention-days: 7

  # Has the token, so it runs only the default branch's code, and treats the variants as data.
  upload:
    if: inputs.upload != 'false'
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    environment: hub
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: toolchain
          create-args: gxx=16 cmake=4.4
      - name: Install Tilewright
        run: |
          python3 -m venv .venv
          CXX=$CONDA_PREFIX/bin/g++ .venv/bin/pip install --quiet \
            --extra-index-url https://download.pytorch.org/whl/cpu '.[hub]'
      - uses: actions/download-artifact@v8
        with:
          pattern: variants-*
          merge-multiple: true
          path: ${{ runner.temp }}/variants
      - name: Upload
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          OWNER: ${{ inputs.repo_prefix }}
          BRANCH: ${{ inputs.target_branch }}
        run: >-
          .venv/bin/tilewright build --skip-build --out "$RUNNER_TEMP/variants"
          --upload="$OWNER" --branch="$BRANCH" -- "$KERNEL"
