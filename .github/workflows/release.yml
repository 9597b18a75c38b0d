# Builds the wheels, tries each on its own platform, and for a tag such as v0.1.0 attaches them to a draft release.
# This workflow has been checked with actionlint, and has never run.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: x86_64}
          - {runner: ubuntu-24.04-arm, arch: aarch64}
          - {runner: macos-15-intel, arch: x86_64}
          - {runner: macos-15, arch: aarch64}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      # The program inside each sandbox is a static Linux one, whatever the host.
      - if: runner.os == 'macOS'
        run: rustup toolchain install stable --profile minimal --target ${{ matrix.arch }}-unknown-linux-musl
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: stable
          target: ${{ matrix.arch }}
          manylinux: "2_28"
          before-script-linux: rustup target add ${{ matrix.arch }}-unknown-linux-musl
          args: --profile dist --out dist
      - name: Install the wheel and run an eval
        run: |
          python3 -m venv "$RUNNER_TEMP/try"
          "$RUNNER_TEMP/try/bin/pip" install --no-index dist/*.whl
          cd "$RUNNER_TEMP"
          try/bin/python - <<'END'
          import evalq
          row = {"input": "2 + 2?", "target": "4", "replay": [{"say": "4"}]}
          run = evalq.run({"model": "replay/recorded", "dataset": [row], "scorers": {"ok": {"type": "exact"}}})
          assert run.scores["ok"].mean == 1, run
          END
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          path: dist
          merge-multiple: true
      - name: Check that the tag is the wheels' version
        run: ls dist/evalq-"${GITHUB_REF_NAME#v}"-*.whl
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
