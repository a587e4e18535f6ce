isograd_target(judge TORCH
  SOURCES check_balance.cpp check_curve.cpp check_pieces.cpp check_resources.cpp check_step.cpp evidence.cpp explain_batch.cpp
          explain_gradients.cpp explain_loss.cpp explain_update.cpp judge.cpp ledger.cpp 
          reference_rerun.cpp replicas.cpp spread.cpp tolerance.cpp
          script/explain.cpp script/judge.cpp script/optimizer.cpp script/ranks.cpp script/runs.cpp script/samples.cpp
  USES bench plan reference reports trace)
isograd_target(isograd-judge PROGRAM SOURCES main.cpp USES judge $<TARGET_NAME_IF_EXISTS:isograd::cuda>)
