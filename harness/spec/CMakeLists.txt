isograd_target(spec SOURCES *.cpp ${PROJECT_BINARY_DIR}/generated/builtin_suites.cpp USES plan)
