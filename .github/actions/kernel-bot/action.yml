name: Kernel bot
description: Answers a /kernel-bot comment, and keeps the reply up to date until its builds have ended.

inputs:
  token:
    description: Needs to write actions, contents, issues, pull requests and statuses.
    required: true
  workflow:
    description: The calling workflow's file, which the bot dispatches again if builds outlast this job.
    default: kernel-bot.yaml

runs:
  using: composite
  steps:
    - shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/kernel-bot"
        "$RUNNER_TEMP/kernel-bot/bin/pip" install --quiet 'PyGithub>=2.11,<3' 'tomli>=2.1,<3'
    # The bot reads the comment from the event file, so none of it is ever part of a script.
    - shell: bash
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        WORKFLOW: ${{ inputs.workflow }}
      run: |
        cd "$GITHUB_ACTION_PATH/../../../python/tilewright"
        "$RUNNER_TEMP/kernel-bot/bin/python" -m bot --continue-in "$WORKFLOW"
