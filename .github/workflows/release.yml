name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, target: aarch64-apple-darwin }
          # The oldest runners, so that the command and the library ask for the oldest glibc.
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      NAME: anekit-${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - name: The command and the C library
        run: |
          cargo build --locked --release -p anekit-cli -p anekit-capi
          tools/c/install "$NAME" target/release
          mkdir "$NAME/bin" dist
          cp target/release/anekit "$NAME/bin"
          cp LICENSE README.md "$NAME"
          tar -czf "dist/$NAME.tar.gz" "$NAME"
      - name: The wheel
        uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist --target-dir target/wheel
          manylinux: "2_28"
      - name: Try what was built
        run: |
          model=crates/anekit/tests/fixtures/onnx/image.onnx
          "$NAME/bin/anekit" check $model
          cc examples/c/run.c -I"$NAME/include/anekit" -L"$NAME/lib" -lanekit -Wl,-rpath,"$PWD/$NAME/lib" -o run
          ./run $model 2 6
          pip install dist/*.whl onnxruntime
          python examples/provider.py $model ${model%.onnx}.inputs.npz
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  # A draft, which a maintainer reads and publishes.
  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum anekit-* > SHA256SUMS && gh release create "$GITHUB_REF_NAME" --draft --repo "$GITHUB_REPOSITORY" anekit-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
