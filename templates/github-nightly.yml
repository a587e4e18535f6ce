# Save as .github/workflows/isograd.yml. The runner needs isograd on PATH.
name: isograd nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  run:
    runs-on: [self-hosted, linux]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      # Two shards on one machine at once would slow each other.
      max-parallel: 1
      matrix:
        shard: [1, 2]
    steps:
      - run: isograd run nightly --shard ${{ matrix.shard }}/2 --out "$RUNNER_TEMP/shard"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.shard }}
          path: ${{ runner.temp }}/shard
          overwrite: true

  compare:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: [self-hosted, linux]
    steps:
      - run: rm -rf shards tonight nights
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - uses: actions/cache/restore@v4
        with:
          path: nights
          key: isograd-nights-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: isograd-nights-
      - name: Merge the shards
        run: isograd report shards --out tonight --format markdown >>"$GITHUB_STEP_SUMMARY"
      - name: Gate against the nights before
        if: ${{ hashFiles('nights/*.json') != '' }}
        run: isograd compare nights tonight --gate --out tonight --format markdown >>"$GITHUB_STEP_SUMMARY"
      - name: Keep the last 14 nights
        if: ${{ !cancelled() }}
        run: |
          mkdir -p nights
          cp tonight/report.json "nights/$(date +%Y%m%d-%H%M%S).json"
          find nights -name '*.json' | sort | head -n -14 | xargs -r rm
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: nights
          key: isograd-nights-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: tonight
          overwrite: true
