# The programs find each other and their libraries by relative paths, so the build's bin/ and lib/ go into one private
# folder, with links to the commands.

set(home lib/isograd)
set(programs isograd isograd-worker isograd-judge)
set(modules isograd-coarse-matmul isograd-memory)
# LibTorch and MPI stay where the build found them. A run path, unlike the older kind, yields to LD_LIBRARY_PATH.
set_target_properties(${programs} ${modules} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
foreach(target ${programs} ${modules})
  target_link_options(${target} PRIVATE LINKER:--enable-new-dtags)
endforeach()

install(TARGETS ${programs} RUNTIME DESTINATION ${home}/bin COMPONENT programs)
install(TARGETS ${modules} LIBRARY DESTINATION ${home}/lib COMPONENT programs)
install(DIRECTORY harness/python/ DESTINATION ${home}/lib/python COMPONENT programs FILES_MATCHING PATTERN *.py
        PATTERN __pycache__ EXCLUDE)
install(DIRECTORY examples DESTINATION ${home}/lib COMPONENT programs PATTERN __pycache__ EXCLUDE)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/links)
foreach(command isograd isograd-judge)
  file(CREATE_LINK ../${home}/bin/${command} ${PROJECT_BINARY_DIR}/links/${command} SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/links/${command} DESTINATION bin COMPONENT commands)
endforeach()
install(DIRECTORY docs examples suites templates DESTINATION share/isograd COMPONENT manual PATTERN __pycache__ EXCLUDE
        PATTERN CMakeLists.txt EXCLUDE)
install(FILES README.md DESTINATION share/isograd COMPONENT manual)
install(FILES reports/report.schema.json DESTINATION share/isograd/reports COMPONENT manual)

set(kind cpu)
if(isograd_has_cuda)
  set(kind cuda)
endif()
set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_FILE_NAME isograd-${PROJECT_VERSION}-torch${LibTorch_VERSION}-${kind}-${CMAKE_SYSTEM_PROCESSOR})
include(CPack)
