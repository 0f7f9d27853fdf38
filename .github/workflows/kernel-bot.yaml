name: Kernel bot

on:
  issue_comment:
    types: [created]
  workflow_dispatch:
    inputs:
      reply_id:
        description: A reply of the bot to bring up to date; the number after "issuecomment-" in its link
        required: true

permissions: {}

jobs:
  answer:
    if: >-
      github.event_name == 'workflow_dispatch' ||
      (github.event.issue.pull_request && contains(github.event.comment.body, '/kernel-bot'))
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      actions: write
      contents: write # for merge-and-upload
      issues: write
      pull-requests: write
      statuses: write
    steps:
      # The default branch. This job never has a pull request's code.
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/kernel-bot
        with:
          token: ${{ github.token }}
