foreach(folder support plan spec protocol comm kernels parallel faults trace telemetry bench judge measure worker python
               cluster launch search workflow cli)
  add_subdirectory(${folder})
endforeach()
