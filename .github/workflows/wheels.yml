name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

# `!cancelled()` lets a job run after an earlier one has failed or timed out.
jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - if: github.ref_type == 'tag'
        run: release/check_tag.sh "$GITHUB_REF_NAME"

  tiny-models:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - run: make build/tiny/done
      - uses: actions/upload-artifact@v7
        with:
          name: tiny-models
          path: build/tiny
          overwrite: true

  base:
    needs: tiny-models
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-24.04, backend: cpu}
          - {os: ubuntu-24.04-arm, backend: cpu}
          - {os: windows-2022, backend: cpu}
          - {os: macos-15, backend: metal}
    uses: ./.github/workflows/wheel.yml
    with:
      os: ${{ matrix.os }}
      backend: ${{ matrix.backend }}

  # Seven architectures would take one runner 3 to 5 hours, so several share the files.
  cuda-parts:
    needs: version
    strategy:
      fail-fast: false
      matrix:
        # Later Windows images have Visual Studio 2026, which CUDA 13.0 refuses.
        os: [ubuntu-24.04, windows-2022]
        part: [1-of-5, 2-of-5, 3-of-5, 4-of-5, 5-of-5]
    uses: ./.github/workflows/wheel.yml
    with:
      os: ${{ matrix.os }}
      backend: cuda
      part: ${{ matrix.part }}

  plugins:
    needs: [tiny-models, base, cuda-parts]
    if: ${{ !cancelled() && needs.tiny-models.result == 'success' }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2022]
        backend: [cuda, vulkan]
    uses: ./.github/workflows/wheel.yml
    with:
      os: ${{ matrix.os }}
      backend: ${{ matrix.backend }}

  release:
    needs: [version, base, plugins]
    if: ${{ !cancelled() && github.ref_type == 'tag' && needs.version.result == 'success' }}
    runs-on: ubuntu-24.04
    concurrency: release
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          pattern: "{passed,objects}-*"
          merge-multiple: true
          path: wheelhouse
      - run: release/publish.sh "$GITHUB_REF_NAME" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: make docs && mv dist/manual dist/index/manual
      - uses: actions/upload-pages-artifact@v4
        with:
          name: pages-${{ github.run_attempt }}  # deploying refuses two artifacts of one name
          path: dist/index
      - id: pages
        uses: actions/deploy-pages@v4
        with:
          artifact_name: pages-${{ github.run_attempt }}
