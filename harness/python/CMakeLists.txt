# A copy beside the programs, so that they find it wherever they are, and Python's caches stay out of the checkout.
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py)
set(copies "")
foreach(file ${files})
  set(copy ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/python/${file})
  add_custom_command(OUTPUT ${copy} DEPENDS ${file} COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${copy}
                     COMMENT "Copying ${file}" VERBATIM)
  list(APPEND copies ${copy})
endforeach()
add_custom_target(python-package ALL DEPENDS ${copies})
