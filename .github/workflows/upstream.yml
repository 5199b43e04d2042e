# Tries upstream's head as the pin, and keeps the report. It commits nothing.
name: upstream
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  move-pin:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - run: sudo apt-get update && sudo apt-get install -y ccache qemu-user
      - run: make move-pin REF=master
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: pin-report
          path: build/pin-report.md
