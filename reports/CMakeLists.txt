# The page's parts are compiled in, so that a page is one file wherever isograd is.
set(scripts page/dom.js page/format.js page/charts.js page/case.js page/run.js page/comparison.js page/main.js)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.css ${scripts})
file(READ page/page.css style)
set(script "")
foreach(file ${scripts})
  file(READ ${file} text)
  string(APPEND script "${text}")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/page.cpp @ONLY CONTENT [[
#include "reports/writers.hpp"

const std::string_view isograd::page_style = R"page(@style@)page";
const std::string_view isograd::page_script = R"page(@script@)page";
]])

isograd_target(reports SOURCES result.cpp USES support)
isograd_target(report_formats
  SOURCES bench_terminal.cpp comparison.cpp comparison_terminal.cpp csv.cpp environment.cpp html.cpp junit.cpp markdown.cpp
          noise.cpp report.cpp report_file.cpp shards.cpp terminal.cpp views.cpp ${PROJECT_BINARY_DIR}/generated/page.cpp
  USES reports)
