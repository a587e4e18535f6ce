isograd_target(plan
  SOURCES case.cpp checkpoint.cpp cost_memory.cpp cost_time.cpp cost_traffic.cpp document.cpp fault_catalog.cpp
          fit_layout.cpp hf_config.cpp judge_plan.cpp key_reader.cpp layout.cpp matrix.cpp mesh.cpp model.cpp model_source.cpp program.cpp
          rank_plan.cpp rope.cpp schedule.cpp simulate.cpp stages.cpp suite.cpp token_file.cpp workload_keys.cpp
          ${PROJECT_BINARY_DIR}/generated/builtin_suites.cpp
  USES support)
