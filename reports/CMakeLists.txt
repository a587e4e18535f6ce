# The page's parts are compiled in, so that a page is one file wherever isograd is.
set(scripts dom.js format.js charts.js case.js answers.js run.js history.js comparison.js main.js)
list(TRANSFORM scripts PREPEND formats/page/)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS formats/page/page.css ${scripts})
file(READ formats/page/page.css style)
set(script "")
foreach(file ${scripts})
  file(READ ${file} text)
  string(APPEND script "${text}")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/page.cpp @ONLY CONTENT [[
#include "reports/formats/writers.hpp"

const std::string_view isograd::page_style = R"page(@style@)page";
const std::string_view isograd::page_script = R"page(@script@)page";
]])

isograd_target(reports SOURCES model/*.cpp USES support)
isograd_target(compare SOURCES compare/*.cpp USES reports)
isograd_target(report_formats SOURCES formats/*.cpp ${PROJECT_BINARY_DIR}/generated/page.cpp USES compare spec)
