# Fails when a fix has drifted on NVIDIA's newest tags, or is no longer needed there.
name: Watch upstream

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: ci/setup-venv
      - run: .venv/bin/python ci/watch_upstream.py | tee "$GITHUB_STEP_SUMMARY"
        shell: bash
        env:
          NGC_API_KEY: ${{ secrets.NGC_API_KEY }}
