# On a version tag, attaches the image, the chart and the wheels to the repository's release.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  chart:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version of the package and the chart
        run: |
          version="${GITHUB_REF_NAME#v}"
          grep -Fx "__version__ = \"$version\"" src/gpudeck/__init__.py
          grep -Fx "version: $version" charts/gpudeck/Chart.yaml
          grep -Fx "appVersion: $version" charts/gpudeck/Chart.yaml
      - uses: azure/setup-helm@v4
      - run: helm package charts/gpudeck --destination dist
      - uses: actions/upload-artifact@v4
        with: {name: chart, path: dist/}

  wheel:
    needs: chart
    # The limiter is compiled, so each architecture has a wheel of its own.
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip wheel --no-deps --wheel-dir dist .
      - name: Check that it has the limiter
        run: unzip -l dist/*.whl gpudeck/limiter/limiter.so
      - uses: actions/upload-artifact@v4
        with: {name: "wheel-${{ matrix.runner }}", path: dist/}

  image:
    needs: chart
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - run: |
          mkdir dist
          docker buildx build --platform linux/amd64,linux/arm64 --provenance=false \
            --tag "gpudeck:${GITHUB_REF_NAME#v}" \
            --output "type=oci,dest=dist/gpudeck-${GITHUB_REF_NAME#v}-image.tar" .
      - uses: actions/upload-artifact@v4
        with: {name: image, path: dist/}

  publish:
    needs: [chart, wheel, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        working-directory: dist
        run: |
          sha256sum gpudeck-* > SHA256SUMS
          gh release view "$GITHUB_REF_NAME" ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          gh release upload --clobber "$GITHUB_REF_NAME" ./*
