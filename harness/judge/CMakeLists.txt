# What isograd itself asks of the judge, with no LibTorch.
isograd_target(judge_policy SOURCES budget.cpp inquiry.cpp USES reports spec)
isograd_target(judge TORCH
  SOURCES evidence.cpp gaps.cpp judge.cpp ledger.cpp tolerance.cpp audit/*.cpp checks/*.cpp diagnosis/*.cpp reference/*/*.cpp
  USES bench judge_policy reference trace)
isograd_target(isograd-judge TORCH PROGRAM SOURCES main.cpp USES judge $<TARGET_NAME_IF_EXISTS:isograd::cuda>)
