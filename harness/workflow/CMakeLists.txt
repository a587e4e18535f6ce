isograd_target(workflow SOURCES *.cpp USES bench judge_policy launch report_formats search)
