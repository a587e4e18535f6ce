# Save as .github/workflows/isograd.yml. The runner needs isograd on PATH.
# To accept a run as the level, as the first night needs, start the workflow by hand and give the reason.
name: isograd nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: To accept this run as the level, as the first night needs, say why
        type: string

# Two runs at once would each save a history without the other's night.
concurrency: isograd-nightly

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
      - run: isograd run nightly --shard ${{ matrix.shard }}/2 --out "$RUNNER_TEMP/shard" --overwrite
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
      - name: Accept the run
        if: ${{ inputs.accept }}
        env:
          REASON: ${{ inputs.accept }}
        run: isograd accept nights tonight --reason="$REASON"
      - name: Gate against the accepted level, and keep the last 90 nights
        run: >-
          isograd compare nights tonight --gate --run-id "$GITHUB_RUN_ID" --keep 90
          --out tonight --format markdown >>"$GITHUB_STEP_SUMMARY"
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
