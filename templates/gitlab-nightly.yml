# Include it from .gitlab-ci.yml, and add a pipeline schedule. The runner needs isograd on PATH.
# To accept a run as the level, as the first night needs, run a pipeline with the reason in the variable ISOGRAD_ACCEPT.
.isograd:
  tags: [gpu]
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" || $ISOGRAD_ACCEPT
      when: always

isograd-run:
  extends: .isograd
  parallel: 2
  # Two shards on one machine at once would slow each other.
  resource_group: isograd
  timeout: 2h
  script:
    - isograd run nightly --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" --out "shards/$CI_NODE_INDEX" --overwrite
  artifacts:
    when: always
    paths: [shards]
    reports:
      junit: shards/*/report.xml

isograd-compare:
  extends: .isograd
  needs: [isograd-run]
  # Two at once would each save a history without the other's night.
  resource_group: isograd
  cache:
    key: isograd-nights
    paths: [nights]
    when: always
  script:
    - rm -rf tonight
    - isograd report shards --out tonight
    - if [ -n "${ISOGRAD_ACCEPT:-}" ]; then isograd accept nights tonight --reason="$ISOGRAD_ACCEPT"; fi
    - isograd compare nights tonight --gate --run-id "$CI_PIPELINE_ID" --keep 90 --out tonight
  artifacts:
    when: always
    paths: [tonight]
    reports:
      junit: tonight/comparison.xml
