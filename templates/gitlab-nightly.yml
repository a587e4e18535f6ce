# Include it from .gitlab-ci.yml, and add a pipeline schedule. The runner needs isograd on PATH.
.isograd:
  tags: [gpu]
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
      when: always

isograd-run:
  extends: .isograd
  parallel: 2
  # Two shards on one machine at once would slow each other.
  resource_group: isograd
  timeout: 2h
  script:
    - isograd run nightly --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" --out "shards/$CI_NODE_INDEX"
  artifacts:
    when: always
    paths: [shards]
    reports:
      junit: shards/*/report.xml

isograd-compare:
  extends: .isograd
  needs: [isograd-run]
  cache:
    key: isograd-nights
    paths: [nights]
    when: always
  script:
    - isograd report shards --out tonight
    - if [ -d nights ]; then isograd compare nights tonight --gate --out tonight; fi
  after_script:
    - mkdir -p nights
    - cp tonight/report.json "nights/$(date +%Y%m%d-%H%M%S).json"
    - find nights -name '*.json' | sort | head -n -14 | xargs -r rm
  artifacts:
    when: always
    paths: [tonight]
    reports:
      junit: tonight/comparison.xml
