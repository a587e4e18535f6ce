# Copies beside the programs, so that they find them wherever they are, and Python's caches stay out of the checkout.
set(copies "")
macro(copy_beside_programs source folder)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${source} ${ARGN})
  foreach(file ${files})
    set(copy ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${folder}/${file})
    add_custom_command(OUTPUT ${copy} DEPENDS ${source}/${file} COMMAND ${CMAKE_COMMAND} -E copy ${source}/${file} ${copy}
                       COMMENT "Copying ${file}" VERBATIM)
    list(APPEND copies ${copy})
  endforeach()
endmacro()
copy_beside_programs(${CMAKE_CURRENT_SOURCE_DIR} python *.py)
# Built-in suites run some of them.
set(examples ${PROJECT_SOURCE_DIR}/examples)
copy_beside_programs(${examples} examples ${examples}/*.py ${examples}/words/*.json ${examples}/words/*.txt)
add_custom_target(python-package ALL DEPENDS ${copies})
