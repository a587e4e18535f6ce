isograd_target(judge TORCH
  SOURCES check_balance.cpp check_resources.cpp check_step.cpp evidence.cpp explain_gradients.cpp explain_norm.cpp gaps.cpp
          judge.cpp ledger.cpp replicas.cpp spread.cpp tolerance.cpp
          model/check_curve.cpp model/check_forward.cpp model/check_pieces.cpp model/explain_batch.cpp
          model/explain_loss.cpp model/reference.cpp model/rerun.cpp model/softmax.cpp model/subject.cpp model/update.cpp
          script/explain.cpp script/optimizer.cpp script/ranks.cpp script/reference.cpp script/runs.cpp script/samples.cpp
  USES bench plan reference reports trace)
isograd_target(isograd-judge TORCH PROGRAM SOURCES main.cpp USES judge $<TARGET_NAME_IF_EXISTS:isograd::cuda>)
